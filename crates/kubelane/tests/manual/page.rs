//! A Markdown file, cut to what the checks read.

use std::{
    fs,
    mem::take,
    path::{Path, PathBuf},
};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use crate::tree;

#[derive(Default)]
pub struct Page {
    pub path: PathBuf,
    pub anchors: Vec<String>,
    pub links: Vec<String>,
    /// Each code span, and each line of a code block with its continuations.
    pub code: Vec<String>,
    rows: Vec<Row>,
}

#[derive(Default)]
pub struct Row {
    /// The anchors of the headings above it, outermost first.
    sections: Vec<String>,
    pub cells: Vec<Cell>,
}

#[derive(Default)]
pub struct Cell {
    pub text: String,
    pub code: Vec<String>,
}

impl Page {
    pub fn all() -> Vec<Self> {
        let files = tree::texts("").into_iter().map(|(path, _)| path);
        files
            .filter(|path| path.extension().is_some_and(|end| end == "md"))
            .map(Self::read)
            .collect()
    }

    /// `path` is absolute, or starts at the repository's root.
    pub fn read(path: impl AsRef<Path>) -> Self {
        let mut page = Self { path: tree::root().join(path), ..Self::default() };
        let markdown = fs::read_to_string(&page.path).unwrap();
        let (mut sections, mut row, mut cell) = (Vec::new(), Row::default(), Cell::default());
        for event in Parser::new_ext(&markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. } | Tag::TableCell | Tag::CodeBlock(_)) => {
                    cell = Cell::default();
                }
                Event::Start(Tag::TableRow) => row.cells.clear(),
                Event::Text(text) => cell.text += &text,
                Event::Code(code) => {
                    cell.text += &code;
                    cell.code.push(code.to_string());
                    page.code.push(code.into_string());
                }
                Event::End(TagEnd::Heading(level)) => {
                    sections.truncate(level as usize - 1);
                    sections.push(anchor(&cell.text));
                    page.anchors.push(anchor(&cell.text));
                }
                Event::End(TagEnd::CodeBlock) => {
                    page.code.extend(cell.text.replace("\\\n", " ").lines().map(String::from));
                }
                Event::End(TagEnd::TableCell) => row.cells.push(take(&mut cell)),
                Event::End(TagEnd::TableRow) => {
                    page.rows.push(Row { sections: sections.clone(), cells: take(&mut row.cells) });
                }
                _ => {}
            }
        }
        page
    }

    /// The table rows under the heading with this anchor, those of its subsections included.
    pub fn rows(&self, anchor: &str) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(move |row| row.is_under(anchor))
    }

    /// The code spans in the first column of those rows.
    pub fn names(&self, anchor: &str) -> impl Iterator<Item = String> {
        self.rows(anchor).flat_map(|row| row.cells[0].code.clone())
    }

    pub fn fault(&self, problem: impl AsRef<str>) -> String {
        format!("{}: {}", self.path.display(), problem.as_ref())
    }
}

impl Row {
    pub fn is_under(&self, anchor: &str) -> bool {
        self.sections.iter().any(|section| section == anchor)
    }
}

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    let kept = heading.chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}
