//! Whatever a page points at exists.

use std::path::Path;

use regex::Regex;

use crate::{assert_none, assert_same, page::Page, tree};

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut faults = Vec::new();
    for page in Page::all() {
        let links = page.links.iter().filter(|link| !link.contains("://"));
        let broken = links.filter(|link| !resolves(&page.path, link));
        faults.extend(broken.map(|link| page.fault(format!("{link} leads nowhere"))));
    }
    assert_none(&faults);
}

#[test]
fn every_repository_path_exists() {
    let path = r"(?:^|[ =])((?:crates|deploy|docs|examples|fuzz|xtask|\.ci|\.github)[/\\]\S*)";
    let path = Regex::new(path).unwrap();
    let mut faults = Vec::new();
    for page in Page::all() {
        let paths = page.code.iter().flat_map(|code| path.captures_iter(code));
        let paths = paths.map(|found| found[1].replace('\\', "/"));
        let absent =
            paths.filter(|path| !path.contains("NAME") && !tree::root().join(path).exists());
        faults.extend(absent.map(|path| page.fault(format!("{path} does not exist"))));
    }
    assert_none(&faults);
}

#[test]
fn every_page_that_a_message_or_comment_names_exists() {
    let link = Regex::new(r"\bdocs/[\w-]+\.md(#[\w-]+)?").unwrap();
    let (base, mut faults) = (tree::root().join("README.md"), Vec::new());
    for (path, text) in tree::texts("") {
        let broken = link.find_iter(&text).filter(|link| !resolves(&base, link.as_str()));
        faults.extend(broken.map(|link| format!("{}: {}", path.display(), link.as_str())));
    }
    assert_none(&faults);
}

#[test]
fn the_index_lists_every_page() {
    let index = Page::read("docs/README.md");
    let is_page = |name: &String| name.ends_with(".md") && !name.contains('/');
    let files = tree::texts("docs").into_iter().filter(|(path, _)| *path != index.path);
    let names = files.map(|(path, _)| path.file_name().unwrap().to_string_lossy().into_owned());
    let listed = index.links.clone().into_iter().filter(is_page);
    assert_same(&listed.collect(), &names.filter(is_page).collect());
}

fn resolves(from: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { from.into() } else { from.with_file_name(file) };
    target.exists() && (anchor.is_empty() || Page::read(target).anchors.iter().any(|a| a == anchor))
}
