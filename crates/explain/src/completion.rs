//! Shell completions. Each shell's script asks the program, so the flag tables are the only list.

use std::collections::BTreeSet;

use kubelane_daemon::flags::{Flag, Kind};

use crate::{command::completions, options::FLAGS, read::Wanted};

/// A command, and what may follow it.
pub struct Subcommand {
    pub name: &'static str,
    pub about: &'static str,
    flags: Vec<Flag<()>>,
    words: Vec<&'static str>,
}

impl Subcommand {
    pub fn new(name: &'static str, about: &'static str) -> Self {
        Self { name, about, flags: Vec::new(), words: Vec::new() }
    }

    pub fn flags<T: 'static>(self, flags: impl IntoIterator<Item = &'static Flag<T>>) -> Self {
        let bare =
            |&Flag { name, short, kind, help, .. }| Flag { name, short, kind, target: (), help };
        Self { flags: flags.into_iter().map(bare).collect(), ..self }
    }

    /// What its argument may be.
    pub fn words(self, words: impl IntoIterator<Item = &'static str>) -> Self {
        Self { words: words.into_iter().collect(), ..self }
    }
}

/// Each shell, and its script.
pub const SCRIPTS: [(&str, &str); 4] = [
    ("bash", include_str!("completion/kubelane.bash")),
    ("zsh", include_str!("completion/kubelane.zsh")),
    ("fish", include_str!("completion/kubelane.fish")),
    ("powershell", include_str!("completion/kubelane.ps1")),
];

/// Completes the last of `words`, in the form that kubectl asks of a plugin: a line for each
/// candidate, with a tab before any description, then `:0` if files fit too and `:4` if not.
pub fn complete(commands: &[Subcommand], words: &[String]) -> String {
    let (last, before) = words.split_last().map_or(("", words), |(last, before)| (last, before));
    // PowerShell before 7.3 cannot pass an empty argument.
    let last = last.trim();
    let (mut candidates, mut takes_file) = (Vec::new(), false);
    if let (Some(name), Some(previous)) = (before.first(), before.last()) {
        // After "--", explain takes the proxy's flags.
        let name = if before.iter().any(|word| word == "--") { "proxy" } else { name };
        if let Some(command) = commands.iter().find(|command| command.name == name) {
            (candidates, takes_file) = candidates_of(command, previous, last);
        }
        if name == "explain"
            && let Some(names) = names_in_cluster(&before[1..], last)
        {
            candidates = names;
        }
    } else {
        candidates.extend(commands.iter().map(|it| format!("{}\t{}", it.name, it.about)));
    }
    candidates.retain(|candidate| candidate.starts_with(last));
    candidates.push(if takes_file { ":0" } else { ":4" }.into());
    candidates.join("\n") + "\n"
}

/// The candidates for the word `last`, and whether a file fits there too.
fn candidates_of(command: &Subcommand, previous: &str, last: &str) -> (Vec<String>, bool) {
    let named = |word: &str| command.flags.iter().find(|flag| is_spelled(flag, word));
    let attached =
        last.split_once('=').and_then(|(word, _)| Some((named(word)?, format!("{word}="))));
    let detached =
        named(previous).filter(|flag| !matches!(flag.kind, Kind::Bool | Kind::OptionalText));
    if let Some((flag, lead)) = attached.or(detached.map(|flag| (flag, String::new()))) {
        let (values, takes_file) = values(flag);
        return (values.iter().map(|value| format!("{lead}{value}")).collect(), takes_file);
    }
    if !last.starts_with('-') && !command.words.is_empty() {
        return (command.words.iter().map(ToString::to_string).collect(), false);
    }
    let listed = command.flags.iter().filter(|flag| !flag.help.is_empty());
    (listed.map(|flag| format!("--{}\t{}", flag.name, flag.help)).collect(), false)
}

/// For a word of `explain` that names something in the cluster. None if no name fits.
fn names_in_cluster(before: &[String], last: &str) -> Option<Vec<String>> {
    let takes_value =
        |word: &str| FLAGS.iter().find(|it| it.kind != Kind::Bool && is_spelled(it, word));
    let (flag, arguments, typed) = match (last.split_once('='), before.split_last()) {
        (_, Some((word, rest))) if takes_value(word).is_some() => (takes_value(word), rest, last),
        (Some((word, typed)), _) => (Some(takes_value(word)?), before, typed),
        _ => (None, before, last),
    };
    let wanted = match flag.map(|flag| flag.name) {
        None if !last.starts_with('-') => Wanted::Service,
        Some("namespace") => Wanted::Namespace,
        Some("node") => Wanted::Node,
        Some("from") if typed.starts_with("pod/") => Wanted::Pod,
        _ => return None,
    };
    let names = BTreeSet::from_iter(completions(arguments, wanted, typed)?);
    let lead = &last[..last.len() - typed.len()];
    let fitting =
        names.iter().filter(|name| name.starts_with(typed) && !name.contains(char::is_control));
    Some(Vec::from_iter(fitting.map(|name| format!("{lead}{name}")))).filter(|all| !all.is_empty())
}

/// Whether `word` is this flag's long or short form, with no value attached.
fn is_spelled<T>(flag: &Flag<T>, word: &str) -> bool {
    word.replace('_', "-").strip_prefix("--") == Some(flag.name)
        || flag.short.is_some_and(|short| word == format!("-{short}"))
}

/// The fixed values of a flag, and whether it takes a path.
fn values(flag: &Flag<()>) -> (&'static [&'static str], bool) {
    let values: &[_] = match flag.name {
        _ if flag.kind == Kind::Bool => &["true", "false"],
        "output" | "logging-format" => &["text", "json"],
        "from" => &["pod", "node", "outside"],
        "cloud-provider" => &["openstack", "azure"],
        "proxy-mode" => &["iptables", "ipvs", "nftables", "kernelspace"],
        "detect-local-mode" => {
            &["ClusterCIDR", "NodeCIDR", "BridgeInterface", "InterfaceNamePrefix"]
        }
        "cloud-config"
        | "config"
        | "kubeconfig"
        | "log-dir"
        | "log-file"
        | "manifests"
        | "tls-cert-file"
        | "tls-private-key-file"
        | "write-config-to" => return (&[], true),
        _ => &[],
    };
    (values, false)
}
