//! YAML and JSON as a tree that keeps lines, quoting and repeated keys, which serde would lose.

mod write;

use std::{collections::HashMap, ops::Index};

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};
pub use write::write;

/// Reads the first document.
pub fn read(text: &str) -> Result<Document, SyntaxError> {
    let mut events = Parser::new_from_str(text);
    let mut builder = Builder::default();
    for event in events.by_ref() {
        let (event, span) =
            event.map_err(|error| SyntaxError::new(text, error.marker().line(), error.info()))?;
        if event == Event::DocumentEnd {
            break;
        }
        let line = span.start.line();
        builder.take(event, line).map_err(|problem| SyntaxError { line, problem })?;
    }
    let has_content = |event: &Event<'_>| match event.scalar() {
        Some((text, style)) => !(style == ScalarStyle::Plain && is_null(text)),
        None => event.is_node(),
    };
    let next = events.map_while(Result::ok).find(|(event, _)| has_content(event));
    Ok(Document { nodes: builder.nodes, next_at: next.map(|(_, span)| span.start.line()) })
}

/// YAML 1.1's booleans, which Kubernetes reads.
pub fn boolean(text: &str) -> Option<bool> {
    match text {
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            Some(true)
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            Some(false)
        }
        _ => None,
    }
}

/// Nodes refer to each other by index, so an alias costs nothing however often it is used.
pub struct Document {
    nodes: Vec<Node>,
    /// The line of a further document.
    pub next_at: Option<usize>,
}

impl Document {
    pub fn root(&self) -> Option<&Node> {
        self.nodes.first()
    }
}

impl Index<usize> for Document {
    type Output = Node;

    fn index(&self, index: usize) -> &Node {
        &self.nodes[index]
    }
}

pub struct Node {
    pub line: usize,
    pub data: Data,
}

pub enum Data {
    Null,
    /// Unquoted, so it may be a number or a boolean.
    Plain(String),
    Quoted(String),
    List(Vec<usize>),
    /// Merged entries come first, so the last of each key wins.
    Mapping(Vec<Entry>),
}

impl Data {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Plain(text) | Self::Quoted(text) => Some(text),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub key: usize,
    pub value: usize,
    pub merged: bool,
}

pub struct SyntaxError {
    pub line: usize,
    pub problem: String,
}

impl SyntaxError {
    /// Names the usual causes, which are hard to see and which the parser finds a line off.
    fn new(text: &str, line: usize, problem: String) -> Self {
        let near = (1..).zip(text.lines()).skip(line.saturating_sub(2)).take(3);
        let mut causes = near.filter_map(|(line, text)| {
            let problem = match text.trim_start_matches(' ') {
                text if text.starts_with('\t') && problem.contains("tab") => {
                    "indented with a tab; YAML needs spaces"
                }
                text if text.starts_with('\u{a0}') || text.contains(":\u{a0}") => {
                    "has a no-break space; type a plain one"
                }
                text if text.starts_with("//") => "a comment must begin with #",
                _ => return None,
            };
            Some(Self { line, problem: problem.into() })
        });
        causes.next().unwrap_or(Self { line, problem })
    }
}

pub const MAX_DEPTH: usize = 32;
pub const MAX_VALUES: usize = 10_000;

#[derive(Default)]
struct Builder {
    nodes: Vec<Node>,
    anchors: HashMap<usize, usize>,
    /// The collections not yet closed, each with its children so far.
    open: Vec<(usize, Vec<usize>)>,
    values: usize,
}

impl Builder {
    fn take(&mut self, event: Event<'_>, line: usize) -> Result<(), String> {
        let (data, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                let plain = match tag.as_ref().and_then(|tag| tag.core_suffix()) {
                    Some(kind) => kind != "str",
                    None => style == ScalarStyle::Plain,
                };
                let data = match plain {
                    true if is_null(&text) => Data::Null,
                    true => Data::Plain(text.into()),
                    false => Data::Quoted(text.into()),
                };
                (data, anchor)
            }
            Event::SequenceStart(_, anchor, _) => (Data::List(Vec::new()), anchor),
            Event::MappingStart(_, anchor, _) => (Data::Mapping(Vec::new()), anchor),
            Event::SequenceEnd | Event::MappingEnd => return self.close(),
            Event::Alias(anchor) => {
                let target = *self.anchors.get(&anchor).ok_or("an alias has no anchor")?;
                return self.attach(target);
            }
            _ => return Ok(()),
        };
        let index = self.nodes.len();
        self.attach(index)?;
        self.anchors.insert(anchor, index);
        if matches!(data, Data::List(_) | Data::Mapping(_)) {
            if self.open.len() == MAX_DEPTH {
                return Err(format!("nested deeper than the limit of {MAX_DEPTH} levels"));
            }
            self.open.push((index, Vec::new()));
        }
        self.nodes.push(Node { line, data });
        Ok(())
    }

    fn attach(&mut self, index: usize) -> Result<(), String> {
        if let Some((_, children)) = self.open.last_mut() {
            children.push(index);
        }
        self.spend(1)
    }

    fn close(&mut self) -> Result<(), String> {
        let (index, children) = self.open.pop().ok_or("a collection ends that never began")?;
        self.nodes[index].data = match self.nodes[index].data {
            Data::List(_) => Data::List(children),
            _ => Data::Mapping(self.entries(&children)?),
        };
        Ok(())
    }

    fn entries(&mut self, children: &[usize]) -> Result<Vec<Entry>, String> {
        let (mut merged, mut own) = (Vec::new(), Vec::new());
        for &[key, value] in children.as_chunks().0 {
            if !matches!(&self.nodes[key].data, Data::Plain(text) if text == "<<") {
                own.push(Entry { key, value, merged: false });
                continue;
            }
            let sources = match &self.nodes[value].data {
                Data::List(items) => items.clone(),
                _ => vec![value],
            };
            // Of several merged mappings the first wins.
            for source in sources.into_iter().rev() {
                let Data::Mapping(entries) = &self.nodes[source].data else {
                    return Err("\"<<\" merges only mappings".into());
                };
                merged.extend(entries.iter().map(|entry| Entry { merged: true, ..*entry }));
                self.spend(entries.len() + 1)?;
            }
        }
        Ok([merged, own].concat())
    }

    fn spend(&mut self, values: usize) -> Result<(), String> {
        self.values += values;
        if self.values > MAX_VALUES {
            return Err(format!("more than the limit of {MAX_VALUES} keys and values"));
        }
        Ok(())
    }
}

fn is_null(text: &str) -> bool {
    matches!(text, "" | "~" | "null" | "Null" | "NULL")
}
