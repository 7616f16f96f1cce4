//! Takes commands from the guide, so that what is tested is what a user pastes.

use std::fs;

use crate::rig::checkout;

/// The first block of shell commands in `docs/migrating.md` that has these words.
#[track_caller]
pub fn commands(words: &str) -> String {
    let text = fs::read_to_string(checkout().join("docs/migrating.md")).unwrap();
    let mut blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let block = blocks.find(|block| block.contains(words));
    block.unwrap_or_else(|| panic!("no command in the guide has {words:?}")).into()
}
