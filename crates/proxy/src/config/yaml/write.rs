//! Writes YAML that reads back as the same value.

use std::fmt::Write;

use kubelane_daemon::logs::escape;
use serde_json::Value as Json;

use super::{boolean, is_null};

/// Writes a mapping with its keys in order, and text quoted wherever it could be misread.
pub fn write(root: &Json) -> String {
    let mut text = String::new();
    write_mapping(&mut text, root, "");
    text
}

fn write_mapping(text: &mut String, mapping: &Json, indent: &str) {
    let mut entries: Vec<_> = mapping.as_object().into_iter().flatten().collect();
    entries.sort_by_key(|(key, _)| *key);
    for (key, value) in entries {
        let _ = write!(text, "{indent}{}:", scalar(&key.as_str().into()));
        match value {
            Json::Object(_) => {
                text.push('\n');
                write_mapping(text, value, &format!("{indent}  "));
            }
            Json::Array(items) => {
                text.push('\n');
                text.extend(items.iter().map(|item| format!("{indent}- {}\n", scalar(item))));
            }
            _ => *text += &format!(" {}\n", scalar(value)),
        }
    }
}

fn scalar(value: &Json) -> String {
    let bare = |text: &str| {
        let word = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/');
        let address = text.starts_with(|c: char| c.is_ascii_digit()) && text.split('.').count() > 3;
        let duration = text.starts_with(|c: char| c.is_ascii_digit()) && text.ends_with('s');
        (word || address || duration)
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:".contains(c))
            && !(text.ends_with(':') || is_null(text) || boolean(text).is_some())
    };
    match value {
        Json::String(text) if bare(text) => text.clone(),
        // JSON is YAML too, but for a few characters that YAML takes only as escapes.
        _ => ['\u{feff}', '\u{fffe}', '\u{ffff}']
            .into_iter()
            .fold(escape(&value.to_string()), |text, c| {
                text.replace(c, &format!("\\u{:x}", u32::from(c)))
            }),
    }
}
