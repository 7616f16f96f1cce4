//! The objects of one kind, and every change to them since the start.

use std::{
    io::{self, Write},
    sync::{Arc, Condvar, Mutex, PoisonError},
    time::{Duration, Instant},
};

use super::protobuf::Message;
use crate::stage::lock;

pub struct Collection {
    api_version: &'static str,
    kind: &'static str,
    /// The places of the items in the order of their names, in which the API server lists.
    order: Vec<usize>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// Each is encoded as a field of the list.
    items: Vec<Arc<[u8]>>,
    /// One frame for each version after the first.
    events: Vec<Arc<[u8]>>,
    closed: bool,
}

impl Collection {
    /// Takes names and encoded objects. An object's position is its place from then on.
    pub fn new(
        api_version: &'static str,
        kind: &'static str,
        objects: impl IntoIterator<Item = (String, Message)>,
    ) -> Self {
        let (names, items): (Vec<_>, Vec<_>) =
            objects.into_iter().map(|(name, object)| (name, item(&object))).unzip();
        let mut order: Vec<_> = (0..names.len()).collect();
        order.sort_by_key(|place| &names[*place]);
        let state = Mutex::new(State { items, events: Vec::new(), closed: false });
        Self { api_version, kind, order, state, changed: Condvar::new() }
    }

    pub fn path(&self) -> String {
        let root = if self.api_version.contains('/') { "apis" } else { "api" };
        format!("/{root}/{}/{}s", self.api_version, self.kind.to_lowercase())
    }

    /// `encode` is given the new resource version.
    pub fn replace(&self, place: usize, encode: impl FnOnce(u64) -> Message) {
        let mut state = lock(&self.state);
        let object = encode(state.version() + 1);
        state.items[place] = item(&object);
        state.events.push(self.frame("MODIFIED", &object));
        drop(state);
        self.changed.notify_all();
    }

    /// Ends every watch.
    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.changed.notify_all();
    }

    /// Lists every object, or the one with this name.
    pub fn list(&self, name: Option<&str>, out: &mut dyn Write) -> io::Result<()> {
        let state = lock(&self.state);
        let all = self.order.iter().map(|place| &state.items[*place]);
        let items: Vec<_> = match name.map(|name| Message::default().text(1, name).to_vec()) {
            // The name is the first field of the first field.
            Some(field) => all
                .filter(|item| item.windows(field.len()).take(HEADERS).any(|part| part == field))
                .cloned()
                .collect(),
            None => all.cloned().collect(),
        };
        let version = state.version().to_string();
        drop(state);
        let mut metadata = Message::default();
        metadata.nested(1, |list| list.text(1, "").text(2, &version).text(3, ""));
        let length = metadata.len() + items.iter().map(|item| item.len()).sum::<usize>();
        out.write_all(self.envelope(&format!("{}List", self.kind)).header(2, length))?;
        out.write_all(&metadata)?;
        items.iter().try_for_each(|item| out.write_all(item))?;
        out.write_all(Message::default().text(3, "").text(4, ""))
    }

    /// Sends each change after `version` as it comes, and a bookmark after a minute without any.
    pub fn watch(&self, version: u64, end: Instant, out: &mut dyn Write) -> io::Result<()> {
        let mut sent = (version - FIRST_VERSION) as usize;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let waits = |state: &mut State| state.events.len() <= sent && !state.closed;
            let woken = self.changed.wait_timeout_while(lock(&self.state), left.min(MINUTE), waits);
            let (state, _) = woken.unwrap_or_else(PoisonError::into_inner);
            if state.closed {
                break;
            }
            let mut frames = state.events.get(sent..).unwrap_or_default().to_vec();
            sent += frames.len();
            if frames.is_empty() {
                let mut bookmark = Message::default();
                bookmark.nested(1, |metadata| metadata.text(6, &state.version().to_string()));
                frames.push(self.frame("BOOKMARK", &bookmark));
            }
            drop(state);
            frames.iter().try_for_each(|frame| out.write_all(frame))?;
            out.flush()?;
        }
        Ok(())
    }

    fn frame(&self, verb: &str, object: &Message) -> Arc<[u8]> {
        let (mut event, mut wrapped) = (Message::default(), self.envelope(self.kind));
        wrapped.bytes(2, object).text(3, "").text(4, "");
        event.text(1, verb).nested(2, |extension| extension.bytes(1, &wrapped));
        [&(event.len() as u32).to_be_bytes(), &event[..]].concat().into()
    }

    /// What comes before an object, which is field 2.
    fn envelope(&self, kind: &str) -> Message {
        let mut envelope = Message::after(b"k8s\0");
        envelope.nested(1, |meta| meta.text(1, self.api_version).text(2, kind));
        envelope
    }
}

impl State {
    fn version(&self) -> u64 {
        FIRST_VERSION + self.events.len() as u64
    }
}

fn item(object: &Message) -> Arc<[u8]> {
    Message::default().bytes(2, object)[..].into()
}

/// As long as those of a cluster that has run for a while.
pub const FIRST_VERSION: u64 = 100_000_000;
/// More bytes than the keys and lengths of an item and of its metadata take.
const HEADERS: usize = 10;
const MINUTE: Duration = Duration::from_secs(60);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_object_is_found_by_its_name() {
        let objects = ["app-1", "app-10"].map(|name| {
            let mut object = Message::default();
            object.nested(1, |metadata| metadata.text(1, name));
            (name.into(), object)
        });
        let mut list = Vec::new();
        Collection::new("v1", "Service", objects).list(Some("app-1"), &mut list).unwrap();
        let list = String::from_utf8_lossy(&list);
        assert!(list.contains("app-1") && !list.contains("app-10"), "{list:?}");
    }

    #[test]
    fn a_list_is_the_present_in_order_and_a_watch_resumes_after_its_version() {
        let object = |text: &str| Message::after(text.as_bytes());
        let objects = ["second", "first"].map(|name| (name.into(), object(name)));
        let collection = Collection::new("v1", "Service", objects);
        for text in ["early", "late"] {
            collection.replace(0, |version| object(&format!("{text} {version}")));
        }
        let mut list = Vec::new();
        collection.list(None, &mut list).unwrap();
        let ((mut reader, mut writer), mut watch) = (io::pipe().unwrap(), [0; 200]);
        let length = std::thread::scope(|scope| {
            let end = Instant::now() + MINUTE;
            let collection = &collection;
            scope.spawn(move || collection.watch(FIRST_VERSION + 1, end, &mut writer));
            let length = io::Read::read(&mut reader, &mut watch).unwrap();
            collection.close();
            length
        });

        let [list, watch] = [&list, &watch[..length]].map(String::from_utf8_lossy);
        assert!(list.ends_with("\x12\x05first\x12\x0elate 100000002\x1a\0\x22\0"), "{list:?}");
        assert!(watch.contains("late 100000002") && !watch.contains("early"), "{watch:?}");
    }
}
