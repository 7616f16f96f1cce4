//! Plurals and lists, for messages.

use std::ops::RangeInclusive;

/// Such as `1 pod` or `2 pods`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Such as `8000-9500`, or `8000`.
pub fn port_range(ports: &RangeInclusive<u16>) -> String {
    let (first, last) = (ports.start(), ports.end());
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}

/// A list within a sentence, such as `a, b and c`, or `a, b, c, d and 9 more`.
pub fn some_of(items: impl IntoIterator<Item: ToString>) -> String {
    let mut items = items.into_iter();
    let first = Vec::from_iter(items.by_ref().take(MAX_NAMED + 1).map(|item| item.to_string()));
    first_of(&first, first.len() + items.count())
}

/// The same, given only the `first` of `total` items: all, or five at least.
pub fn first_of(first: &[String], total: usize) -> String {
    match first {
        _ if total > MAX_NAMED + 1 => {
            format!("{} and {} more", first[..MAX_NAMED].join(", "), total - MAX_NAMED)
        }
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => first.concat(),
    }
}

/// Groups values by key, in the order in which the keys first appear, so that each is said once.
pub fn group<K: PartialEq, V>(pairs: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut groups = Vec::<(K, Vec<V>)>::new();
    for (key, value) in pairs {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, values)) => values.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}

/// Makes a sentence of a log's or an Event's phrase. A field's name keeps its case.
pub fn sentence(phrase: &str) -> String {
    let mut text = phrase.trim_end_matches('.').to_owned() + ".";
    let mut first_word = phrase.bytes().take_while(|byte| *byte != b' ');
    if first_word.all(|byte| byte.is_ascii_lowercase()) {
        text[..1].make_ascii_uppercase();
    }
    text
}

const MAX_NAMED: usize = 4;
