//! Tags, whose keys Azure compares in any case.

use std::collections::BTreeMap;

/// Reads `a=b,c=d`. Also returns the entries that are not of that form.
pub fn parse_tags(list: &str) -> (BTreeMap<String, String>, Vec<String>) {
    let (mut pairs, mut others) = (Vec::new(), Vec::new());
    for entry in list.split(',').filter(|entry| !entry.trim().is_empty()) {
        match entry.split_once('=') {
            Some((key, value)) if !key.trim().is_empty() && !value.contains('=') => {
                pairs.push((key.into(), value.into()))
            }
            _ => others.push(entry.trim().into()),
        }
    }
    (merge(pairs), others)
}

/// Of keys that differ only in case, the last counts.
pub(super) fn merge(pairs: impl IntoIterator<Item = (String, String)>) -> BTreeMap<String, String> {
    let mut tags = BTreeMap::new();
    for (key, value) in pairs.into_iter().filter(|(key, _)| !key.trim().is_empty()) {
        // ARM reserves the value "null", and spaces are the way round that.
        let value = if value.trim().eq_ignore_ascii_case("null") { &value } else { value.trim() };
        tags.insert(key.trim().to_lowercase(), (key.trim().to_owned(), value.to_owned()));
    }
    tags.into_values().collect()
}
