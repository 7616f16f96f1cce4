//! Text that must not be shown as it is: others' words, and secrets.

use std::fmt;

use kubelane_model::escape;
use secrecy::{ExposeSecret, SecretString};

/// Makes others' text safe and short enough for a log line or an Event.
pub fn printable(text: &str) -> String {
    shorten(text, MAX_PRINTED)
}

/// A password, token or key. It can be compared, but prints as stars.
#[derive(Clone)]
pub struct Secret(SecretString);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into().into())
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

pub(crate) fn shorten(text: &str, characters: usize) -> String {
    let text = text.trim();
    match text.char_indices().nth(characters) {
        Some((end, _)) => escape(&text[..end]) + "…",
        None => escape(text),
    }
}

const MAX_PRINTED: usize = 700;
