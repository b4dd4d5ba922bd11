//! Reads JSON requests as clients write them: null means absent, and a number may be `16.0` or
//! `"16"`. Every error names its field, and fields that nobody reads are listed.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    mem,
};

use plimsoll_proto::Failure;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, value::RawValue};

const MAX_IGNORED: usize = 32;
const MAX_NAME_CHARS: usize = 64;

/// Reads the object in `bytes`, which errors call `name`. Also returns the fields that `reader`
/// left alone.
pub fn read<T>(
    name: &str,
    bytes: &[u8],
    reader: impl FnOnce(&mut Fields) -> Result<T, Failure>,
) -> Result<(T, Vec<String>), Failure> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let raw = serde_json::from_slice(bytes).map_err(|error| {
        let field = field_of_syntax_error(bytes);
        let problem = format!("is not valid JSON: {error}");
        Failure::invalid(field.as_deref().unwrap_or(name), problem)
    })?;
    let ignored = RefCell::default();
    let root = Json {
        path: name.to_owned(),
        raw,
        ignored: &ignored,
    };
    let mut fields = root.object()?;
    fields.prefix.clear();
    let value = reader(&mut fields)?;
    drop(fields);
    Ok((value, ignored.take().into_iter().collect()))
}

/// Replaces each escape of half a surrogate pair with that of U+FFFD. A client that cuts a string in
/// the middle of an emoji sends one, in that turn and in every later one.
pub fn mend_surrogates(json: &mut [u8]) {
    let unit_at = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while at < json.len() {
        if json[at] != b'\\' {
            at += 1;
            continue;
        }
        match (unit_at(json, at), unit_at(json, at + 6)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => at += 12,
            (Some(0xD800..0xE000), _) => json[at..at + 6].copy_from_slice(br"\ufffd"),
            _ => at += 2,
        }
    }
}

/// The field in which a text stops being JSON. Python writes NaN and Infinity, which JSON lacks.
fn field_of_syntax_error(bytes: &[u8]) -> Option<String> {
    let mut deserializer = serde_json::Deserializer::from_slice(bytes);
    let parsed: Result<BTreeMap<String, IgnoredAny>, _> =
        serde_path_to_error::deserialize(&mut deserializer);
    let path = parsed.err()?.path().to_string();
    let is_unknown = matches!(path.as_str(), "." | "?");
    (!is_unknown).then_some(path)
}

/// A value that has not been read yet.
pub struct Json<'a> {
    path: String,
    raw: &'a RawValue,
    ignored: &'a RefCell<BTreeSet<String>>,
}

/// An object. The fields that are left in it when it is dropped count as ignored.
pub struct Fields<'a> {
    prefix: String,
    entries: BTreeMap<String, &'a RawValue>,
    ignored: &'a RefCell<BTreeSet<String>>,
}

impl<'a> Json<'a> {
    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn invalid(&self, problem: impl Into<String>) -> Failure {
        Failure::invalid(&self.path, problem)
    }

    pub fn must_be(&self, kind: impl Display) -> Failure {
        let shown: String = self.raw.get().chars().take(40).collect();
        let more = if shown.len() < self.raw.get().len() {
            "…"
        } else {
            ""
        };
        self.invalid(format!("is {shown}{more}, but must be {kind}"))
    }

    /// Lists this value among the fields that had no effect, under a word such as its type.
    pub fn leave_out(&self, word: &str) {
        drop(Fields {
            prefix: format!("{}.", self.path),
            entries: [(word.to_owned(), self.raw)].into(),
            ignored: self.ignored,
        });
    }

    fn parse<T: Deserialize<'a>>(&self) -> Result<T, Failure> {
        serde_json::from_str(self.raw.get())
            .map_err(|error| self.invalid(format!("is not valid JSON: {error}")))
    }

    pub fn is_text(&self) -> bool {
        self.raw.get().starts_with('"')
    }

    pub fn is_list(&self) -> bool {
        self.raw.get().starts_with('[')
    }

    pub fn text(&self) -> Result<String, Failure> {
        if self.is_text() {
            self.parse()
        } else {
            Err(self.must_be("a string"))
        }
    }

    /// Reads a JSON document that is given either as itself or in a string.
    pub fn document(&self) -> Result<String, Failure> {
        if self.is_text() {
            self.parse()
        } else {
            Ok(self.raw.get().to_owned())
        }
    }

    fn unquoted(&self) -> &str {
        self.raw.get().trim_matches('"').trim()
    }

    pub fn flag(&self) -> Result<bool, Failure> {
        match self.unquoted() {
            "true" | "True" | "1" => Ok(true),
            "false" | "False" | "0" => Ok(false),
            _ => Err(self.must_be("true or false")),
        }
    }

    pub fn number(&self) -> Result<f32, Failure> {
        self.unquoted()
            .parse()
            .map_err(|_| self.must_be("a number"))
    }

    pub fn whole(&self) -> Result<i128, Failure> {
        let text = self.unquoted();
        if let Ok(number) = text.parse() {
            return Ok(number);
        }
        match text.parse::<f64>() {
            Ok(number) if number.fract() == 0.0 => Ok(number as i128),
            _ => Err(self.must_be("a whole number")),
        }
    }

    pub fn int(&self) -> Result<i32, Failure> {
        self.whole()?
            .try_into()
            .map_err(|_| self.must_be("within the range of 32 bits"))
    }

    /// Reads a limit, for which any huge number means "no limit".
    pub fn ceiling(&self) -> Result<i32, Failure> {
        if self.whole()? > i32::MAX.into() {
            Ok(i32::MAX)
        } else {
            self.int()
        }
    }

    pub fn items(&self) -> Result<impl ExactSizeIterator<Item = Json<'a>>, Failure> {
        if !self.is_list() {
            return Err(self.must_be("a list"));
        }
        let items: Vec<&RawValue> = self.parse()?;
        let item = |(index, raw)| Json {
            path: format!("{}[{index}]", self.path),
            raw,
            ignored: self.ignored,
        };
        Ok(items.into_iter().enumerate().map(item))
    }

    pub fn list<T>(
        &self,
        item: impl Fn(&Json<'a>) -> Result<T, Failure>,
    ) -> Result<Vec<T>, Failure> {
        self.items()?.map(|json| item(&json)).collect()
    }

    /// Reads a list, but refuses one with over `limit` items before it reads any of them.
    pub fn short_list<T>(
        &self,
        limit: usize,
        item: impl Fn(&Json<'a>) -> Result<T, Failure>,
    ) -> Result<Vec<T>, Failure> {
        let items = self.items()?;
        crate::request::at_most(&self.path, items.len(), limit, "items")?;
        items.map(|json| item(&json)).collect()
    }

    /// Reads a text, a list of token ids, or a list of up to `limit` of either.
    pub fn texts_or_token_ids<T>(
        &self,
        limit: usize,
        text: fn(String) -> T,
        token_ids: fn(Vec<i32>) -> T,
    ) -> Result<Vec<T>, Failure> {
        let one = |json: &Json| {
            if json.is_list() {
                json.list(Json::int).map(token_ids)
            } else if json.is_text() {
                json.text().map(text)
            } else {
                Err(json.must_be("a string or a list of token ids"))
            }
        };
        if !self.is_list() {
            return Ok(vec![one(self)?]);
        }
        match self.items()?.next() {
            None => Err(self.invalid("is empty")),
            Some(first) if first.is_text() || first.is_list() => self.short_list(limit, one),
            Some(_) => Ok(vec![one(self)?]),
        }
    }

    pub fn object(&self) -> Result<Fields<'a>, Failure> {
        if !self.raw.get().starts_with('{') {
            return Err(self.must_be("an object"));
        }
        let mut entries: BTreeMap<String, &RawValue> = self.parse()?;
        entries.retain(|_, raw| raw.get() != "null");
        Ok(Fields {
            prefix: format!("{}.", self.path),
            entries,
            ignored: self.ignored,
        })
    }

    /// Whether this value is one of those in `list`, which is a JSON array without its brackets.
    pub fn is_among(&self, list: &str) -> bool {
        let among = |value: Value| {
            let same = |other: &Value| {
                *other == value || (other.is_number() && other.as_f64() == value.as_f64())
            };
            serde_json::from_str::<Vec<Value>>(&format!("[{list}]"))
                .is_ok_and(|list| list.iter().any(same))
        };
        self.raw.get().len() < 256 && self.parse().is_ok_and(among)
    }
}

impl<'a> Fields<'a> {
    pub fn take(&mut self, name: &str) -> Option<Json<'a>> {
        let raw = self.entries.remove(name)?;
        Some(Json {
            path: format!("{}{name}", self.prefix),
            raw,
            ignored: self.ignored,
        })
    }

    pub fn get<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&Json<'a>) -> Result<T, Failure>,
    ) -> Result<Option<T>, Failure> {
        self.take(name).map(|json| read(&json)).transpose()
    }

    /// Reads a field, or returns the default if the field is absent.
    pub fn or_default<T: Default>(
        &mut self,
        name: &str,
        read: impl FnOnce(&Json<'a>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.get(name, read).map(Option::unwrap_or_default)
    }

    pub fn need<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&Json<'a>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.get(name, read)?
            .ok_or_else(|| Failure::invalid(format!("{}{name}", self.prefix), "is missing"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn names(&self) -> Vec<String> {
        self.entries.keys().cloned().collect()
    }

    /// Moves the fields of a nested object into this one.
    pub fn absorb(&mut self, mut nested: Self) -> Result<(), Failure> {
        for (name, raw) in mem::take(&mut nested.entries) {
            if self.has(&name) {
                let problem = format!("has {}, which is also beside it", Failure::quote(&name));
                return Err(Failure::invalid(
                    nested.prefix.trim_end_matches('.'),
                    problem,
                ));
            }
            self.entries.insert(name, raw);
        }
        Ok(())
    }

    /// Takes all the fields that are left, as the text of an object.
    pub fn take_rest(&mut self) -> Result<String, Failure> {
        serde_json::to_string(&mem::take(&mut self.entries))
            .map_err(|error| Failure::Internal(error.to_string()))
    }

    /// Counts a field as read if it has one of these [values](Json::is_among).
    pub fn allow(&mut self, name: &str, values: &str) {
        if let Some(other) = self.take(name).filter(|json| !json.is_among(values)) {
            self.entries.insert(name.to_owned(), other.raw);
        }
    }

    /// Refuses each of these fields, unless it has one of the [values](Json::is_among) that ask for
    /// nothing.
    pub fn refuse(&mut self, unsupported: &[(&str, &str)]) -> Result<(), Failure> {
        for (name, neutral_values) in unsupported {
            if let Some(json) = self.take(name)
                && !json.is_among(neutral_values)
            {
                return Err(json.invalid("is not supported here; leave it out"));
            }
        }
        Ok(())
    }
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        let mut ignored = self.ignored.borrow_mut();
        let room = MAX_IGNORED.saturating_sub(ignored.len());
        // Without indices, a field that every message has is named once.
        let prefix = || {
            self.prefix
                .chars()
                .filter(|letter| !letter.is_ascii_digit())
        };
        for name in self.entries.keys().take(room) {
            let path = prefix().chain(name.chars());
            ignored.insert(path.take(MAX_NAME_CHARS).collect());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(body: &str) -> Result<Option<i32>, String> {
        let read = read("body", body.as_bytes(), |fields| {
            fields.get("n", Json::ceiling)
        });
        read.map(|(count, _)| count)
            .map_err(|failure| failure.to_string())
    }

    #[test]
    fn a_number_is_read_in_any_spelling() {
        for body in [
            r#"{"n":16}"#,
            r#"{"n": 16.0}"#,
            r#"{"n": "16"}"#,
            r#"{"\u006e": 1.6e1}"#,
            "\u{feff} {\"n\":\r\n16}\n",
        ] {
            assert_eq!(count(body), Ok(Some(16)), "{body}");
        }
        assert_eq!(
            [r#"{"n": null}"#, r#"{"n": 1e30}"#].map(count),
            [Ok(None), Ok(Some(i32::MAX))]
        );
    }

    #[test]
    fn half_a_surrogate_pair_becomes_the_replacement_character() {
        let mut json = br#""\ud83d\ude00 \\ud83d \ude00 \ud83d\ud83d\ude00 \ud83d""#.to_vec();
        mend_surrogates(&mut json);
        let text: String = serde_json::from_slice(&json).unwrap();
        assert_eq!(text, "😀 \\ud83d \u{fffd} \u{fffd}😀 \u{fffd}");
    }

    #[test]
    fn an_error_names_its_field() {
        for (body, start) in [
            (r#"{"n": 1.5}"#, "n: is 1.5, but must be a whole number"),
            (r#"{"a": 1, "n": NaN}"#, "n: is not valid JSON"),
            (r#"{"n": -Infinity}"#, "n: is not valid JSON"),
            ("[1]", "body: is [1], but must be an object"),
            ("", "body: is not valid JSON"),
            ("n=1", "body: is not valid JSON"),
            (r#"{"n": 1"#, "body: is not valid JSON"),
        ] {
            let message = count(body).unwrap_err();
            assert!(message.starts_with(start), "{body}: {message}");
        }
    }

    #[test]
    fn unread_fields_are_listed_once_however_deep_they_nest() {
        let deep = "[".repeat(100_000) + &"]".repeat(100_000);
        let body = format!(r#"{{"list": [{{"a": 1}}, {{"a": 2, "b": null}}], "deep": {deep}}}"#);
        let read = read("body", body.as_bytes(), |fields| {
            fields.need("list", |list| list.list(|item| item.object().map(drop)))
        });
        assert_eq!(read.unwrap().1, ["deep", "list[].a"]);
    }
}
