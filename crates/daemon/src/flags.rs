//! Command lines in the syntax of Kubernetes' components (Go's pflag), read by a table.

mod value;

use std::fmt::Write;

pub use value::{Kind, Value, parse_bool, parse_int};

/// Returns each flag that was given, once: the last value wins, and lists add up.
pub fn parse<'t, T>(
    table: &[&'t Flag<T>],
    arguments: &[String],
) -> Result<Vec<(&'t Flag<T>, Value)>, FlagError> {
    // Units leave an empty argument where a quoted variable is unset.
    let refuse =
        |word: &str| if word.is_empty() { Ok(()) } else { Err(FlagError::Positional(word.into())) };
    read(table, arguments, refuse)
}

/// Like [`parse`], for a command that a person types. Adds to `words` each argument that is no flag
/// and no flag's value.
pub fn parse_with_words<'t, T>(
    table: &'t [Flag<T>],
    arguments: &[String],
    words: &mut Vec<String>,
) -> Result<Vec<(&'t Flag<T>, Value)>, FlagError> {
    let given = read(&Vec::from_iter(table), arguments, |word| {
        words.push(word.into());
        Ok(())
    })?;
    // An unset shell variable must not turn into another cluster, or into all namespaces.
    match given.iter().find(|(_, value)| value.to_string().is_empty()) {
        Some((flag, _)) => Err(FlagError::NoValue { flag: flag.name }),
        None => Ok(given),
    }
}

fn read<'t, T>(
    table: &[&'t Flag<T>],
    arguments: &[String],
    mut word: impl FnMut(&str) -> Result<(), FlagError>,
) -> Result<Vec<(&'t Flag<T>, Value)>, FlagError> {
    let mut given: Vec<(&Flag<T>, Value)> = Vec::new();
    let mut arguments = arguments.iter();
    while let Some(argument) = arguments.next() {
        if argument == "--" {
            break;
        }
        if !argument.starts_with('-') {
            word(argument)?;
            continue;
        }
        let (flag, attached) = look_up(table, argument)?;
        let text = match (attached, flag.kind) {
            (Some(text), _) => text,
            (None, Kind::Bool | Kind::OptionalText) => "true",
            (None, _) => arguments.next().ok_or(FlagError::NoValue { flag: flag.name })?,
        };
        let value = flag.kind.parse(text).ok_or_else(|| FlagError::BadValue {
            flag: flag.name,
            value: text.to_owned(),
            expected: flag.kind.expected(),
        })?;
        match (given.iter_mut().find(|(known, _)| known.name == flag.name), value) {
            (Some((_, Value::List(items))), Value::List(more)) => items.extend(more),
            (Some((_, old)), value) => *old = value,
            (None, value) => given.push((flag, value)),
        }
    }
    arguments.try_for_each(|rest| word(rest)).map(|()| given)
}

/// Lists the flags that have help text under a title, with any default that `default` knows.
pub fn help<T>(title: &str, flags: &[Flag<T>], default: impl Fn(&T) -> Option<String>) -> String {
    let mut text = format!("{title}:\n");
    for flag in flags.iter().filter(|flag| !flag.help.is_empty()) {
        let short = flag.short.map(|short| format!("-{short}, ")).unwrap_or_default();
        let mut usage = format!("{short}--{}{}", flag.name, flag.kind.placeholder());
        if usage.len() > USAGE_WIDTH {
            let _ = writeln!(text, "  {usage}");
            usage.clear();
        }
        let default = default(&flag.target).map(|value| format!(" [{value}]")).unwrap_or_default();
        let _ = writeln!(text, "  {usage:USAGE_WIDTH$}  {}{default}", flag.help);
    }
    text
}

/// The name most like `wanted`, if any is close.
pub fn closest<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let wanted: String = wanted.chars().take(64).flat_map(char::to_lowercase).collect();
    names
        .map(|name| (strsim::damerau_levenshtein(&wanted, &name.to_lowercase()), name))
        .filter(|(distance, _)| *distance <= wanted.len() / 3)
        .min()
        .map(|(_, name)| name)
}

/// One row of the table. `target` tells the caller where the value belongs.
#[derive(Debug)]
pub struct Flag<T> {
    pub name: &'static str,
    pub short: Option<char>,
    pub kind: Kind,
    pub target: T,
    /// Empty hides the flag.
    pub help: &'static str,
}

impl<T> Flag<T> {
    pub const fn new(name: &'static str, kind: Kind, target: T, help: &'static str) -> Self {
        Self { name, short: None, kind, target, help }
    }

    pub const fn short(mut self, short: char) -> Self {
        self.short = Some(short);
        self
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum FlagError {
    #[error("unknown flag {given:?}; {}", match .closest {
        Some(name) => format!("did you mean --{name}?"),
        None => "see --help".to_owned(),
    })]
    Unknown { given: String, closest: Option<&'static str> },
    #[error("--{flag} needs a value")]
    NoValue { flag: &'static str },
    #[error("--{flag}: expected {expected}, found {value:?}")]
    BadValue { flag: &'static str, value: String, expected: &'static str },
    #[error("unexpected argument {0:?}; a switch takes its value after \"=\", as in --flag=false")]
    Positional(String),
}

/// Finds the flag that `argument` names, and the value attached to it.
fn look_up<'t, 'a, T>(
    table: &[&'t Flag<T>],
    argument: &'a str,
) -> Result<(&'t Flag<T>, Option<&'a str>), FlagError> {
    let Some(body) = argument.strip_prefix('-').filter(|body| !body.is_empty()) else {
        return Err(FlagError::Positional(argument.to_owned()));
    };
    let (head, attached) = body.split_once('=').map_or((body, None), |(a, b)| (a, Some(b)));
    let name = head.strip_prefix('-').unwrap_or(head).replace('_', "-");
    let found = if head.starts_with('-') {
        table.iter().find(|flag| flag.name == name).map(|flag| (*flag, attached))
    } else {
        table.iter().find_map(|flag| match body.strip_prefix(flag.short?)? {
            "" => Some((*flag, None)),
            rest if rest.starts_with('=') => Some((*flag, Some(&rest[1..]))),
            // "-version" is a long flag that lacks a dash, not -v with the value "ersion".
            rest => flag.kind.parse(rest).map(|_| (*flag, Some(rest))),
        })
    };
    found.ok_or_else(|| FlagError::Unknown {
        given: format!("-{head}"),
        closest: closest(&name, table.iter().map(|flag| flag.name)),
    })
}

const USAGE_WIDTH: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;

    static TABLE: [Flag<()>; 5] = [
        Flag::new("v", Kind::Int, (), "Verbosity").short('v'),
        Flag::new("masquerade-all", Kind::Bool, (), "Masquerade"),
        Flag::new("cidrs", Kind::List, (), ""),
        Flag::new("name", Kind::Text, (), ""),
        Flag::new("version", Kind::OptionalText, (), ""),
    ];

    fn read(line: &str) -> String {
        let arguments: Vec<_> = line.split(' ').map(String::from).collect();
        match parse(&TABLE.each_ref(), &arguments) {
            Ok(given) => given.iter().map(|(f, value)| format!("{}={value};", f.name)).collect(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn every_spelling_of_a_flag_reads_alike() {
        for line in ["-v8", "-v=8", "-v 8", "--v=8", "--v 0x8", "--v=010", "-v1 -v8", "-v8  --"] {
            assert_eq!(read(line), "v=8;", "{line}");
        }
        assert_eq!(read("--masquerade_all --version"), "masquerade-all=true;version=true;");
        assert_eq!(read("--masquerade-all=F --version=raw"), "masquerade-all=false;version=raw;");
        assert_eq!(read("--cidrs a,b --cidrs= --cidrs=c"), "cidrs=a,b,c;");
        assert_eq!(read("--name=a_b=c --v -3"), "name=a_b=c;v=-3;");
    }

    #[test]
    fn mistakes_are_named() {
        for (line, message) in [
            ("--masquerade-all false", "unexpected argument \"false\""),
            ("--masquerade-all=yes", "--masquerade-all: expected true or false"),
            ("--masqerade-all", "did you mean --masquerade-all?"),
            ("-version", "did you mean --version?"),
            ("--token=secret", "unknown flag \"--token\"; see --help"),
            ("--name", "--name needs a value"),
            ("--v=2147483648", "32 bits"),
            ("--v=0x-1", "32 bits"),
            ("-- x", "unexpected argument"),
        ] {
            assert!(read(line).contains(message), "{line}: {}", read(line));
        }
    }

    #[test]
    fn help_leaves_out_hidden_flags() {
        let text = help("Logs", &TABLE, |()| Some("0".into()));
        assert!(text.contains("-v, --v N") && text.contains("Verbosity [0]"), "{text}");
        assert!(!text.contains("cidrs"));
    }
}
