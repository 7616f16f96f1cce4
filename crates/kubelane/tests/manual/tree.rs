//! The repository's files.

use std::{
    fs,
    path::{Path, PathBuf},
};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the crate is in crates/")
}

/// Every file under `folder`, with its text, but for build output and what is not UTF-8.
pub fn texts(folder: &str) -> Vec<(PathBuf, String)> {
    let (mut folders, mut texts) = (vec![root().join(folder)], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            if !path.is_dir() {
                texts.extend(fs::read_to_string(&path).map(|text| (path, text)));
            } else if !path.ends_with("target") && !path.ends_with(".git") {
                folders.push(path);
            }
        }
    }
    texts
}

/// The Rust under `folder` that is shipped, as one text.
pub fn code(folder: &str) -> String {
    let is_shipped = |path: &Path| {
        let name = path.strip_prefix(root()).unwrap().to_string_lossy();
        name.contains("/src/") && name.ends_with(".rs") && !name.contains("test")
    };
    let files = texts(folder).into_iter().filter(|(path, _)| is_shipped(path));
    files
        .map(|(_, text)| text.split("#[cfg(test)]\nmod tests {").take(1).collect::<String>())
        .collect()
}
