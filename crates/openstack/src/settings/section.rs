//! The keys of one section, read by type. What nobody asked for is reported at the end.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use kubelane_daemon::{GoDuration, flags::closest};

use super::{ConfigError, gcfg::Entry};

pub struct Section {
    file: String,
    title: &'static str,
    settings: BTreeMap<String, Setting>,
    asked: Vec<&'static str>,
    pub warnings: Vec<ConfigError>,
}

/// A value and where it stands, which may be in `clouds.yaml` under another name.
#[derive(Clone)]
pub struct Setting {
    pub file: String,
    pub line: usize,
    pub key: String,
    pub value: Option<String>,
    pub cut_short: bool,
}

impl Setting {
    pub fn fault(&self, problem: impl Display) -> ConfigError {
        ConfigError::new(&self.file, self.line, format!("{} {problem}", self.key))
    }
}

type Read<T> = Result<Option<T>, ConfigError>;

impl Section {
    pub fn new<'a>(
        file: &str,
        title: &'static str,
        entries: impl Iterator<Item = &'a Entry>,
    ) -> Self {
        let setting = |&Entry { line, ref key, ref value, cut_short }: &Entry| {
            let (file, value) = (file.into(), value.clone());
            (key.clone(), Setting { file, line, key: key.clone(), value, cut_short })
        };
        let settings = entries.map(setting).collect();
        Self { file: file.into(), title, settings, asked: Vec::new(), warnings: Vec::new() }
    }

    /// Empty text is `None`.
    pub fn text(&mut self, key: &'static str) -> Read<String> {
        let Some(setting) = self.ask(key) else { return Ok(None) };
        let text = setting.value.clone().ok_or_else(|| setting.fault("needs = and a value"))?;
        if setting.cut_short {
            self.warn(key, "ends at a # or ;, which begins a comment; to keep the rest, put it in double quotes");
        }
        let quoted =
            |(open, close)| text.len() > 1 && text.starts_with(open) && text.ends_with(close);
        if [('\'', '\''), ('“', '”'), ('‘', '’')].into_iter().any(quoted) {
            self.warn(
                key,
                "keeps its quotes as part of the value; only plain double quotes are dropped",
            );
        }
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    pub fn flag(&mut self, key: &'static str) -> Read<bool> {
        if self.ask(key).is_some_and(|setting| setting.value.is_none()) {
            return Ok(Some(true));
        }
        self.parsed(key, "true or false", |text| match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        })
    }

    pub fn number(&mut self, key: &'static str) -> Read<u32> {
        self.parsed(key, "a whole number, 0 or more", |text| {
            match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
                Some(digits) => u32::from_str_radix(digits, 16).ok(),
                None => text.parse().ok(),
            }
        })
    }

    pub fn duration(&mut self, key: &'static str) -> Read<Duration> {
        let expected = "a duration with its unit, such as 5s or 1m30s";
        self.parsed(key, expected, |text| text.parse::<GoDuration>().ok()?.to_std())
    }

    /// The error quotes the value, so this is not for secrets.
    pub fn parsed<T>(
        &mut self,
        key: &'static str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Read<T> {
        let Some(setting) = self.ask(key) else { return Ok(None) };
        let text = setting.value.as_deref().unwrap_or_default();
        parse(text)
            .map(Some)
            .ok_or_else(|| setting.fault(format!("is {text:?}; expected {expected}")))
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.settings.get(key).is_some_and(|setting| setting.value.as_deref() != Some(""))
    }

    /// Whether the key is there with an empty value.
    pub fn is_blank(&self, key: &str) -> bool {
        self.settings.contains_key(key) && !self.is_set(key)
    }

    /// Sets a key, or clears it, and returns what it was.
    pub fn replace(&mut self, key: &str, setting: Option<Setting>) -> Option<Setting> {
        match setting {
            Some(setting) => self.settings.insert(key.into(), setting),
            None => self.settings.remove(key),
        }
    }

    /// Points at the key's line, or at the file if the key is missing.
    pub fn fault(&self, key: &str, problem: impl Display) -> ConfigError {
        if let Some(setting) = self.settings.get(key) {
            return setting.fault(problem);
        }
        let slip = self.settings.values().find(|setting| {
            !self.asked.contains(&setting.key.as_str())
                && closest(&setting.key, [key].into_iter()).is_some()
        });
        ConfigError::new(
            &self.file,
            slip.map(|slip| slip.line),
            format!("[{}] {key} {problem}", self.title),
        )
    }

    pub fn warn(&mut self, key: &str, problem: impl Display) {
        self.warnings.push(self.fault(key, problem));
    }

    /// The warnings, with one for each unknown key.
    pub fn finish(mut self) -> Vec<ConfigError> {
        for (key, setting) in
            self.settings.iter().filter(|(key, _)| !self.asked.contains(&key.as_str()))
        {
            let like = match key.replace("project-", "tenant-") {
                renamed if self.asked.contains(&renamed.as_str()) => Some(renamed),
                _ => closest(key, self.asked.iter().copied()).map(Into::into),
            };
            let hint = like.map(|like| format!("; did you mean {like}?")).unwrap_or_default();
            self.warnings.push(
                setting.fault(format!("is not a key of [{}], and is ignored{hint}", self.title)),
            );
        }
        self.warnings.sort_by_key(|warning| warning.line);
        self.warnings.dedup();
        self.warnings
    }

    fn ask(&mut self, key: &'static str) -> Option<Setting> {
        self.asked.push(key);
        self.settings.get(key).cloned()
    }
}
