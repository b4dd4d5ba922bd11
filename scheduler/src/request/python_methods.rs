//! The string methods and tests that Jinja takes from Python, where minijinja lacks them or
//! differs.

use minijinja::{
    Environment, Error, ErrorKind, State, Value,
    value::{Kwargs, ValueKind, from_args},
};
use minijinja_contrib::pycompat;

pub fn add_to(environment: &mut Environment) {
    environment.set_unknown_method_callback(method);
    environment.add_filter("indent", indent);
    let has_items = |value: &Value| {
        matches!(
            value.kind(),
            ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Undefined
        )
    };
    environment.add_test("sequence", has_items);
    environment.add_test("iterable", move |value: &Value| {
        has_items(value) || value.kind() == ValueKind::Iterable
    });
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let list = |parts: &[&str]| parts.iter().copied().map(Value::from).collect();
    let argument = || from_args::<(&str,)>(args).map(|(text,)| text);
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(argument()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let separator = argument()?;
            match text.split_once(separator) {
                Some((before, after)) => list(&[before, separator, after]),
                None => list(&[text, "", ""]),
            }
        }
        (Some(text), "rpartition") => {
            let separator = argument()?;
            match text.rsplit_once(separator) {
                Some((before, after)) => list(&[before, separator, after]),
                None => list(&["", "", text]),
            }
        }
        (Some(text), "rsplit") => {
            let (at, cuts): (&str, Option<i64>) = from_args(args)?;
            let pieces = cuts
                .and_then(|cuts| usize::try_from(cuts).ok())
                .map_or(usize::MAX, |cuts| cuts + 1);
            let mut parts: Vec<_> = text.rsplitn(pieces, at).collect();
            parts.reverse();
            list(&parts)
        }
        (Some(text), "index") => {
            let at = text
                .find(argument()?)
                .ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "substring not found"))?;
            text[..at].chars().count().into()
        }
        _ => pycompat::unknown_method_callback(state, value, name, args)?,
    })
}

fn indent(
    text: &str,
    width: Option<u8>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let width = width.or(options.get("width")?).unwrap_or(4);
    let indents_first = first.or(options.get("first")?).unwrap_or(false);
    let indents_blank = blank.or(options.get("blank")?).unwrap_or(false);
    options.assert_all_used()?;
    let mut lines = Vec::new();
    for (index, line) in format!("{text}\n").lines().enumerate() {
        let is_indented = match index {
            0 => indents_first,
            _ => indents_blank || !line.is_empty(),
        };
        let spaces = if is_indented { width.into() } else { 0 };
        lines.push(" ".repeat(spaces) + line);
    }
    Ok(lines.join("\n"))
}
