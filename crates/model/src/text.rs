//! Others' words, made safe to print.

use std::fmt::Write;

/// Makes others' text safe and short enough for a log line or an Event.
pub fn printable(text: &str) -> String {
    shorten(text, 700)
}

/// Trims the text, cuts it to so many characters, and escapes it.
pub fn shorten(text: &str, characters: usize) -> String {
    let (start, ellipsis) = cut(text.trim(), characters);
    escape(start) + ellipsis
}

/// A user's value in quotes, for a message that finds fault with it. Stray spaces and invisible
/// characters show, since they may be the fault.
pub fn quote(text: &str) -> String {
    let (start, ellipsis) = cut(text, 80);
    format!("{start:?}{ellipsis}")
}

/// A command that we print may be pasted into a shell.
pub fn shell_quote(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=,".contains(c)) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Spells out, in JSON's way, whatever could break a line or steer a terminal.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\n' => escaped.push_str(r"\n"),
            '\0'..' ' | '\x7f'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                let _ = write!(escaped, "\\u{:04x}", u32::from(c));
            }
            _ => escaped.push(c),
        }
    }
    escaped
}

/// Such as `a, b, c`, or with a limit of 2, `a, b and 1 more`.
pub fn at_most(limit: usize, items: &[String]) -> String {
    match items.split_at_checked(limit) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

fn cut(text: &str, characters: usize) -> (&str, &'static str) {
    text.char_indices().nth(characters).map_or((text, ""), |(end, _)| (&text[..end], "…"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printed_text_is_short_and_cannot_drive_a_terminal() {
        assert_eq!(printable(" a \"b\"\n\x1b[2J "), r#"a "b"\n\u001b[2J"#);
        assert_eq!(printable(&"é".repeat(9000)), "é".repeat(700) + "…");
        assert_eq!(quote("a\u{a0}\x1b "), r#""a\u{a0}\u{1b} ""#);
    }
}
