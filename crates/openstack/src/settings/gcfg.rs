//! The syntax of `cloud.conf`: git's configuration format, as Go's gcfg reads it.
//!
//! No error quotes a value or a whole line, as either may be a password.

/// A section header and the lines under it.
pub struct Block {
    pub line: usize,
    pub name: String,
    pub subsection: Option<String>,
    pub entries: Vec<Entry>,
}

impl Block {
    pub fn is(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

pub struct Entry {
    pub line: usize,
    /// In lower case.
    pub key: String,
    /// `None` for a key without `=`.
    pub value: Option<String>,
    /// A comment began in the middle of a word.
    pub cut_short: bool,
}

/// The error is a line and what is wrong there.
pub fn parse(text: &str) -> Result<Vec<Block>, (usize, &'static str)> {
    let text = text.trim_start_matches('\u{feff}').replace('\r', "");
    let mut lines = text.lines().zip(1..);
    let (mut blocks, mut count) = (Vec::<Block>::new(), 0);
    while let Some((text, line)) = lines.next() {
        let (text, fault) = (text.trim_start(), |problem| (line, problem));
        if is_blank(text) {
            continue;
        }
        count += 1;
        if count > MAX_LINES {
            return Err(fault("more than the limit of 5000 sections and keys"));
        }
        if let Some(rest) = text.strip_prefix('[') {
            blocks.push(header(rest, line).map_err(fault)?);
            continue;
        }
        let block = blocks.last_mut().ok_or(fault("expected a section such as [Global] first"))?;
        let (key, rest) = name(text).map_err(fault)?;
        let mut entry = Entry { line, key: key.to_lowercase(), value: None, cut_short: false };
        match rest.strip_prefix('=') {
            Some(rest) => {
                let more = lines.by_ref().map(|(text, _)| text);
                let (text, cut_short) = value(rest.trim_start(), more).map_err(fault)?;
                (entry.value, entry.cut_short) = (Some(text), cut_short);
            }
            None if is_blank(rest) => {}
            None => return Err(fault("expected key = value")),
        }
        block.entries.push(entry);
    }
    Ok(blocks)
}

fn header(text: &str, line: usize) -> Result<Block, &'static str> {
    const FORM: &str = "expected [Section] or [Section \"name\"], alone on its line";
    let (name, mut rest) = name(text.trim_start())?;
    let mut subsection = None;
    if let Some(quoted) = rest.strip_prefix('"') {
        let mut characters = quoted.chars();
        let text = subsection.insert(String::new());
        read_quoted(&mut characters, text)?;
        if text.is_empty() {
            return Err("the name in quotes is empty");
        }
        rest = characters.as_str().trim_start();
    }
    match rest.strip_prefix(']') {
        Some(rest) if is_blank(rest) => {
            Ok(Block { line, name: name.into(), subsection, entries: Vec::new() })
        }
        _ => Err(FORM),
    }
}

/// Splits off a key or a section's name.
fn name(text: &str) -> Result<(&str, &str), &'static str> {
    let end = text.find(|c: char| !c.is_alphanumeric() && c != '-').unwrap_or(text.len());
    let (name, rest) = text.split_at(end);
    if !name.starts_with(char::is_alphabetic) {
        return Err("expected a name, or a comment that begins with # or ;");
    }
    if rest.starts_with('_') {
        return Err("a name cannot hold _; use - instead");
    }
    Ok((name, rest.trim_start()))
}

/// Reads to the end of the value, and tells whether a comment cut a word short.
fn value<'a>(
    first: &'a str,
    mut more: impl Iterator<Item = &'a str>,
) -> Result<(String, bool), &'static str> {
    let (mut text, mut characters) = (String::new(), first.chars());
    // Space after this length is dropped.
    let (mut kept, mut cut_short) = (0, false);
    while let Some(c) = characters.next() {
        match c {
            '#' | ';' => {
                cut_short = kept == text.len() && !characters.as_str().starts_with(' ');
                break;
            }
            '"' => read_quoted(&mut characters, &mut text)?,
            '\\' => match characters.next() {
                Some('"') => text.push('"'),
                Some(_) => return Err("a \\ must be written \\\\, inside double quotes"),
                None => characters = more.next().unwrap_or_default().chars(),
            },
            _ => text.push(c),
        }
        if !c.is_whitespace() {
            kept = text.len();
        }
    }
    text.truncate(kept);
    Ok((text, cut_short))
}

/// Reads past the closing quote.
fn read_quoted(
    characters: &mut std::str::Chars<'_>,
    text: &mut String,
) -> Result<(), &'static str> {
    loop {
        text.push(match characters.next().ok_or("a double quote is not closed")? {
            '"' => return Ok(()),
            '\\' => match characters.next() {
                Some(c @ ('\\' | '"')) => c,
                Some('n') => '\n',
                Some('t') => '\t',
                _ => return Err("inside quotes the escapes are \\\\, \\\", \\n and \\t"),
            },
            c => c,
        });
    }
}

fn is_blank(text: &str) -> bool {
    matches!(text.trim_start().chars().next(), None | Some('#' | ';'))
}

const MAX_LINES: usize = 5000;
