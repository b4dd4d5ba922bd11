//! The `tojson` filter of `transformers`, which is Python's `json.dumps`. Jinja's own escapes HTML.

use minijinja::{
    Error, ErrorKind, Value,
    value::{Kwargs, ValueKind},
};

use super::escaper::GUARD;

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        _ if indent.is_some() => (",", ": "),
        _ => (", ", ": "),
    };
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    let ensure_ascii = options
        .get::<Option<bool>>("ensure_ascii")?
        .unwrap_or(false);
    options.assert_all_used()?;
    let style = Style {
        indent,
        comma,
        colon,
        sort_keys,
        ensure_ascii,
    };
    style.dump(value, 0)
}

/// `json.dumps`, with the default settings of [`tojson`].
pub fn dumps(value: &Value) -> Result<String, Error> {
    let style = Style {
        indent: None,
        comma: ", ",
        colon: ": ",
        sort_keys: false,
        ensure_ascii: false,
    };
    style.dump(value, 0)
}

struct Style<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    sort_keys: bool,
    ensure_ascii: bool,
}

impl Style<'_> {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        match value.kind() {
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let name = self.scalar(&key.to_string().into())?;
                    let item = self.dump(&value.get_item(key)?, depth + 1)?;
                    Ok(format!("{name}{}{item}", self.colon))
                };
                Ok(format!("{{{}}}", self.list(keys.iter().map(entry), depth)?))
            }
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                Ok(format!("[{}]", self.list(items, depth)?))
            }
            _ => self.scalar(value),
        }
    }

    fn list(
        &self,
        items: impl Iterator<Item = Result<String, Error>>,
        depth: usize,
    ) -> Result<String, Error> {
        let items = items.collect::<Result<Vec<_>, _>>()?;
        if items.is_empty() {
            return Ok(String::new());
        }
        let Some(indent) = self.indent else {
            return Ok(items.join(self.comma));
        };
        let new_line = |depth: usize| format!("\n{}", " ".repeat(indent.min(64) * depth));
        let inner = new_line(depth + 1);
        let separator = format!("{}{inner}", self.comma);
        let joined = items.join(&separator);
        Ok(format!("{inner}{joined}{}", new_line(depth)))
    }

    fn scalar(&self, value: &Value) -> Result<String, Error> {
        let text = serde_json::to_string(value)
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
        if !self.ensure_ascii {
            return Ok(text);
        }
        let escape = |unit: u16| {
            if unit < 0x7f {
                char::from(unit as u8).to_string()
            } else {
                format!("\\u{unit:04x}")
            }
        };
        let parts = text
            .split(GUARD)
            .map(|part| part.encode_utf16().map(escape).collect());
        Ok(parts.collect::<Vec<String>>().join(GUARD))
    }
}
