//! Settings files in YAML or JSON, as a tree of text with a line for each value.
//!
//! Scalars stay as they were typed, so a password such as `0123` or `no` is not taken for a number
//! or a boolean.

mod comments;

use std::{collections::HashMap, fmt};

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use self::comments::without_comments;
use crate::printable;

/// Something to say about a settings file. As an error, it stops the file from being used.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigError {
    pub file: String,
    pub line: Option<usize>,
    pub problem: String,
}

impl ConfigError {
    pub fn new(file: &str, line: impl Into<Option<usize>>, problem: impl fmt::Display) -> Self {
        Self { file: printable(file), line: line.into(), problem: printable(&problem.to_string()) }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.file, self.problem),
            None if self.problem.contains(&self.file) => f.write_str(&self.problem),
            None => write!(f, "{}: {}", self.file, self.problem),
        }
    }
}

impl std::error::Error for ConfigError {}

#[derive(Clone)]
pub struct Node {
    /// That of its key, if it has one.
    pub line: usize,
    pub data: Data,
}

#[derive(Clone)]
pub enum Data {
    Null,
    Text(String),
    List(Vec<Node>),
    /// Of repeated keys the last counts.
    Map(Vec<(String, Node)>),
}

impl Node {
    /// Reads a file's only document. JSON may have `//` and `/* */` comments.
    pub fn parse(file: &str, text: &str) -> Result<Self, ConfigError> {
        let bare = without_comments(text);
        let text = if bare.trim_start().starts_with('{') { &bare } else { text };
        let events = Parser::new_from_str(text).map(|event| match event {
            Ok((event, span)) => Ok((event, span.start.line())),
            Err(error) => Err((error.marker().line(), error.info().to_string())),
        });
        let mut reader = Reader { events, anchors: HashMap::new(), weight: 0 };
        reader.document().map_err(|(line, problem)| {
            let line = line.min(text.lines().count()).max(1);
            let fenced = text.lines().nth(line - 1).is_some_and(|text| text.starts_with("```"));
            ConfigError::new(
                file,
                line,
                if fenced { "remove the Markdown fence" } else { &problem },
            )
        })
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entries()?.iter().rfind(|(own, _)| own == key).map(|(_, node)| node)
    }

    /// Null counts as an empty mapping.
    pub fn entries(&self) -> Option<&[(String, Self)]> {
        match &self.data {
            Data::Map(entries) => Some(entries),
            Data::Null => Some(&[]),
            _ => None,
        }
    }
}

/// A line and what is wrong there.
type Fault = (usize, String);

struct Reader<I> {
    events: I,
    /// Each with its weight.
    anchors: HashMap<usize, (Node, usize)>,
    /// About the bytes held, aliases expanded.
    weight: usize,
}

impl<'a, I: Iterator<Item = Result<(Event<'a>, usize), Fault>>> Reader<I> {
    fn document(&mut self) -> Result<Node, Fault> {
        let mut root = Node { line: 1, data: Data::Null };
        while let Some(node) = self.node(0)? {
            match (&root.data, &node.data) {
                (_, Data::Null) => {}
                (Data::Null, _) => root = node,
                _ => return Err((node.line, "a second document begins; keep only one".into())),
            }
        }
        Ok(root)
    }

    /// `None` at the end of a collection or of the file.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, Fault> {
        let before = self.weight;
        let (data, anchor, line) = loop {
            let Some((event, line)) = self.events.next().transpose()? else { return Ok(None) };
            if depth > MAX_DEPTH {
                return Err((line, format!("nested deeper than the limit of {MAX_DEPTH} levels")));
            }
            break match event {
                Event::Scalar(text, style, anchor, _) => {
                    self.weight += text.len();
                    (scalar(&text, style).map_err(|problem| (line, problem.into()))?, anchor, line)
                }
                Event::SequenceStart(_, anchor, _) => {
                    (Data::List(self.items(depth)?), anchor, line)
                }
                Event::MappingStart(_, anchor, _) => (mapping(self.items(depth)?)?, anchor, line),
                Event::Alias(anchor) => {
                    let found = self.anchors.get(&anchor).filter(|(node, _)| fits(node, depth));
                    let (node, weight) = found.ok_or((line, "an alias nests too deeply".into()))?;
                    self.weight += weight;
                    (node.data.clone(), 0, line)
                }
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => return Ok(None),
                _ => continue,
            };
        };
        self.weight += size_of::<Node>();
        if self.weight > MAX_WEIGHT {
            return Err((line, format!("expands to more than the limit of {MAX_WEIGHT} bytes")));
        }
        let node = Node { line, data };
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), self.weight - before));
        }
        Ok(Some(node))
    }

    fn items(&mut self, depth: usize) -> Result<Vec<Node>, Fault> {
        std::iter::from_fn(|| self.node(depth + 1).transpose()).collect()
    }
}

fn scalar(text: &str, style: ScalarStyle) -> Result<Data, &'static str> {
    match text {
        _ if style != ScalarStyle::Plain => Ok(Data::Text(text.into())),
        "" | "~" | "null" | "Null" | "NULL" => Ok(Data::Null),
        _ if text.starts_with(['“', '”', '„', '‘', '’']) => {
            Err("has curly quotes; type plain ones")
        }
        _ if text.starts_with('\u{a0}') || text.ends_with('\u{a0}') || text.contains(":\u{a0}") => {
            Err("has a no-break space; type a plain one")
        }
        _ => Ok(Data::Text(text.into())),
    }
}

fn mapping(items: Vec<Node>) -> Result<Data, Fault> {
    let (mut merged, mut own) = (Vec::new(), Vec::new());
    let mut items = items.into_iter();
    while let (Some(Node { line, data: key }), Some(Node { data, .. })) =
        (items.next(), items.next())
    {
        match (key, data) {
            (Data::Text(key), Data::Map(entries)) if key == "<<" => merged.extend(entries),
            (Data::Text(key), Data::List(maps)) if key == "<<" => {
                merged.extend(maps.iter().rev().filter_map(Node::entries).flatten().cloned());
            }
            (Data::Text(key), data) => own.push((key, Node { line, data })),
            _ => return Err((line, "a key must be text".into())),
        }
    }
    merged.append(&mut own);
    Ok(Data::Map(merged))
}

fn fits(node: &Node, depth: usize) -> bool {
    depth <= MAX_DEPTH
        && match &node.data {
            Data::List(items) => items.iter().all(|item| fits(item, depth + 1)),
            Data::Map(entries) => entries.iter().all(|(_, value)| fits(value, depth + 1)),
            _ => true,
        }
}

const MAX_DEPTH: usize = 32;
const MAX_WEIGHT: usize = 4 << 20;
