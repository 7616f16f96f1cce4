//! The keys of one object, read by type and in any case. Null counts as absent.

use std::{cell::RefCell, fmt::Display, ops::RangeInclusive, str::FromStr};

use kubelane_daemon::flags::closest;
use kubelane_rest::{
    Secret,
    settings::{Data, Node},
};

use super::ConfigError;

/// The warnings about one file.
pub struct Notes {
    file: String,
    warnings: RefCell<Vec<ConfigError>>,
}

impl Notes {
    pub fn new(file: &str) -> Self {
        Self { file: file.into(), warnings: RefCell::default() }
    }

    pub fn finish(self) -> Vec<String> {
        let mut warnings = self.warnings.into_inner();
        warnings.sort_by_key(|warning| warning.line);
        warnings.dedup();
        warnings.iter().map(ToString::to_string).collect()
    }
}

/// When dropped, it warns of each key that nobody asked for but that is much like one asked for.
pub struct Fields<'a> {
    entries: &'a [(String, Node)],
    /// The object's place, such as `nodeSelector.`, and its line. The root has neither.
    prefix: String,
    line: Option<usize>,
    asked: RefCell<Vec<&'static str>>,
    notes: &'a Notes,
}

type Read<T> = Result<Option<T>, ConfigError>;

impl<'a> Fields<'a> {
    pub fn root(node: &'a Node, notes: &'a Notes) -> Result<Self, ConfigError> {
        let problem = "expected a JSON object, or YAML keys and values";
        let entries =
            node.entries().ok_or_else(|| ConfigError::new(&notes.file, node.line, problem))?;
        Ok(Self { entries, prefix: String::new(), line: None, asked: RefCell::default(), notes })
    }

    /// Trimmed. Empty text is `None`.
    pub fn text(&self, key: &'static str) -> Read<String> {
        match self.verbatim(key)?.unwrap_or_default().trim() {
            "" => Ok(None),
            text if text.contains(char::is_control) => {
                Err(self.fault(key, "must be one line of text, with no control character"))
            }
            text => Ok(Some(text.into())),
        }
    }

    pub fn required(&self, key: &'static str) -> Result<String, ConfigError> {
        self.text(key)?.ok_or_else(|| self.fault(key, "is missing"))
    }

    pub fn secret(&self, key: &'static str) -> Read<Secret> {
        Ok(self.verbatim(key)?.filter(|text| !text.is_empty()).map(Secret::new))
    }

    pub fn flag(&self, key: &'static str) -> Read<bool> {
        self.parsed(key, "true or false", |text| match text.to_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Some(true),
            "false" | "no" | "n" | "off" => Some(false),
            _ => None,
        })
    }

    /// Absent means off.
    pub fn is_on(&self, key: &'static str) -> Result<bool, ConfigError> {
        Ok(self.flag(key)?.unwrap_or(false))
    }

    /// Zero is `None`: tools that write the file put it for "the default".
    pub fn number<T>(&self, key: &'static str, range: RangeInclusive<T>) -> Read<T>
    where
        T: FromStr + PartialOrd + Default + Display,
    {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        let number = self.parsed(key, &expected, |text| {
            let number = text.strip_suffix(".0").unwrap_or(text).parse().ok();
            number.filter(|number| range.contains(number) || *number == T::default())
        });
        Ok(number?.filter(|number| *number != T::default()))
    }

    pub fn choice<T: Copy>(&self, key: &'static str, choices: &[(&str, T)]) -> Read<T> {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        self.parsed(key, &format!("one of {}", names.join(", ")), |text| {
            choices
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(text))
                .map(|(_, value)| *value)
        })
    }

    /// For a value with which upstream starts all the same: a wrong one gets a warning, and means
    /// `fallback`. `instead` says so in words.
    pub fn or_else<T>(&self, read: Read<T>, fallback: Option<T>, instead: &str) -> Option<T> {
        read.unwrap_or_else(|mut error| {
            error.problem = format!("{}; {instead}", error.problem);
            self.notes.warnings.borrow_mut().push(error);
            fallback
        })
    }

    pub fn object(&self, key: &'static str) -> Read<Self> {
        self.ask(key).map(|node| self.nested(node, key)).transpose()
    }

    pub fn objects(&self, key: &'static str) -> Result<Vec<Self>, ConfigError> {
        let items = self.list(key)?.iter().enumerate();
        items.map(|(index, node)| self.nested(node, &format!("{key}[{index}]"))).collect()
    }

    pub fn texts(&self, key: &'static str) -> Result<Vec<String>, ConfigError> {
        self.list(key)?.iter().map(|node| self.item(node, key)).collect()
    }

    /// An object whose keys are the user's own, as they were typed.
    pub fn pairs(&self, key: &'static str) -> Result<Vec<(String, String)>, ConfigError> {
        let entries = self.object(key)?.map_or(&[][..], |object| object.entries);
        entries.iter().map(|(name, node)| Ok((name.clone(), self.item(node, key)?))).collect()
    }

    /// Points at the key's line, else at what may be a slip for it, else at the object.
    pub fn fault(&self, key: &str, problem: impl Display) -> ConfigError {
        let mut entries = self.entries.iter().rev();
        let own = entries.clone().find(|(name, _)| name.eq_ignore_ascii_case(key));
        let entry = own.or_else(|| entries.find(|(name, _)| self.meant(name) == Some(key)));
        self.at(entry.map(|(_, node)| node.line).or(self.line), key, problem)
    }

    pub fn warn(&self, key: &str, problem: impl Display) {
        self.notes.warnings.borrow_mut().push(self.fault(key, problem));
    }

    pub fn accept(&self, keys: &[&'static str]) {
        self.asked.borrow_mut().extend(keys);
    }

    /// Refuses any key that nobody asked for.
    pub fn allow_no_more(&self) -> Result<(), ConfigError> {
        match self.entries.iter().find(|(name, _)| !self.was_asked(name)) {
            Some((name, _)) => {
                Err(self.fault(name, format!("is not one of {}", self.asked.borrow().join(", "))))
            }
            None => Ok(()),
        }
    }

    fn parsed<T>(
        &self,
        key: &'static str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Read<T> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        parse(&text)
            .map(Some)
            .ok_or_else(|| self.fault(key, format!("is {text:?}; expected {expected}")))
    }

    pub fn verbatim(&self, key: &'static str) -> Read<&'a str> {
        match self.ask(key).map(|node| &node.data) {
            None => Ok(None),
            Some(Data::Text(text)) => Ok(Some(text)),
            Some(_) => Err(self.fault(key, "must be a single value, not a list or an object")),
        }
    }

    fn list(&self, key: &'static str) -> Result<&'a [Node], ConfigError> {
        match self.ask(key).map(|node| &node.data) {
            None => Ok(&[]),
            Some(Data::List(items)) => Ok(items),
            Some(_) => Err(self.fault(key, "must be a list")),
        }
    }

    fn item(&self, node: &Node, key: &str) -> Result<String, ConfigError> {
        match &node.data {
            Data::Text(text) => Ok(text.clone()),
            Data::Null => Ok(String::new()),
            _ => Err(self.at(Some(node.line), key, "must hold only text")),
        }
    }

    fn nested(&self, node: &'a Node, name: &str) -> Result<Self, ConfigError> {
        let (line, prefix) = (Some(node.line), format!("{}{name}.", self.prefix));
        let entries = node.entries().ok_or_else(|| self.at(line, name, "must be an object"))?;
        Ok(Self { entries, prefix, line, asked: RefCell::default(), notes: self.notes })
    }

    fn ask(&self, key: &'static str) -> Option<&'a Node> {
        self.accept(&[key]);
        let mut found =
            self.entries.iter().rev().filter(|(name, _)| name.eq_ignore_ascii_case(key));
        let (_, node) = found.next()?;
        if let Some((_, earlier)) = found.next() {
            self.warn(key, format!("is also set on line {}; the last counts", earlier.line));
        }
        Some(node).filter(|node| !matches!(node.data, Data::Null))
    }

    fn at(&self, line: Option<usize>, key: &str, problem: impl Display) -> ConfigError {
        ConfigError::new(&self.notes.file, line, format!("{}{key} {problem}", self.prefix))
    }

    fn was_asked(&self, name: &str) -> bool {
        self.asked.borrow().iter().any(|key| key.eq_ignore_ascii_case(name))
    }

    /// The key for which `name` may be a slip. Other programs have many keys that end as ours do.
    fn meant(&self, name: &str) -> Option<&'static str> {
        let end = name.to_ascii_lowercase();
        if self.was_asked(name) || end.ends_with("ratelimit") || end.ends_with("ttlinseconds") {
            return None;
        }
        closest(
            name,
            self.asked.borrow().iter().copied().filter(|key| key.len().abs_diff(name.len()) < 3),
        )
    }
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        for (name, node) in self.entries.iter().take(MAX_CHECKED) {
            if let Some(key) = self.meant(name) {
                let problem = format!("is not a known key, and is ignored; did you mean {key}?");
                self.notes.warnings.borrow_mut().push(self.at(Some(node.line), name, problem));
            }
        }
    }
}

/// Comparing names is slow, and a real file has about a hundred.
const MAX_CHECKED: usize = 300;
