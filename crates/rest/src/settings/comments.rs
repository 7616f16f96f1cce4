//! Comments in JSON, which people write though it has none.

/// Drops comments that stand outside quotes, and keeps every line where it was.
pub fn without_comments(text: &str) -> String {
    let (mut bare, mut rest) = (String::with_capacity(text.len()), text);
    let (mut quote, mut escaped) = (None, false);
    while let Some(c) = rest.chars().next() {
        // An unquoted URL has `//` too, but no space or punctuation before it.
        let between = |c: char| c.is_whitespace() || ",{}[]\"".contains(c);
        let may_begin = quote.is_none() && (bare.is_empty() || bare.ends_with(between));
        let comment = match rest.as_bytes() {
            [b'/', b'/', ..] | [b'#', ..] if may_begin => {
                Some(rest.find('\n').unwrap_or(rest.len()))
            }
            [b'/', b'*', ..] if may_begin => {
                Some(rest[2..].find("*/").map_or(rest.len(), |at| at + 4))
            }
            _ => None,
        };
        if let Some(length) = comment {
            bare.extend(rest[..length].matches('\n'));
            rest = &rest[length..];
            continue;
        }
        match c {
            _ if quote == Some(c) && !escaped => quote = None,
            '"' | '\'' if quote.is_none() => quote = Some(c),
            _ => {}
        }
        escaped = c == '\\' && quote == Some('"') && !escaped;
        // JSON may be indented with tabs, which YAML forbids.
        bare.push(if c == '\t' && quote.is_none() { ' ' } else { c });
        rest = &rest[c.len_utf8()..];
    }
    bare
}
