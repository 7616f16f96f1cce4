//! The command line of `explain`.

use std::path::PathBuf;

use kubelane_daemon::{
    flags::{
        self, Flag,
        Kind::{Bool, Repeated, Text},
        Value,
    },
    settings::{ConfigError, Values},
};
use kubelane_model::shell_quote;

use self::Owner::{Controller, Explain, Proxy};
use crate::{
    error::Error,
    target::{ClientArg, PodArg, TargetArg, names_the_kind},
};

pub struct Options {
    pub target: Option<TargetArg>,
    pub namespace: Option<String>,
    pub node: Option<String>,
    pub from: Option<ClientArg>,
    /// In place of `from`, until its address is known.
    pub from_pod: Option<PodArg>,
    pub probe: bool,
    pub json: bool,
    /// Whether to compare with this host's data plane, if the user has said.
    pub live: Option<bool>,
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// `--as` and `--as-group`.
    pub impersonate: Option<(String, Vec<String>)>,
    pub manifests: Vec<PathBuf>,
    pub cloud_provider: Option<String>,
    /// What follows `--`.
    pub proxy_arguments: Vec<String>,
    given: Vec<(&'static Flag<Owner>, Value)>,
}

impl Options {
    /// None if the user asks for help.
    pub fn parse(arguments: &[String]) -> Result<Option<Self>, Error> {
        let mut halves = arguments.splitn(2, |argument| argument == "--");
        let (own, mut words) = (halves.next().unwrap_or_default(), Vec::new());
        let given = flags::parse_with_words(FLAGS, own, &mut words).map_err(ConfigError::from)?;
        let values = Values::of_flags(&given, |_| Value::List(Vec::new()));
        if values.is_on("help") {
            return Ok(None);
        }
        let targets = match &words[..] {
            [kind, _] if names_the_kind(kind) => &words[1..],
            all => all,
        };
        if let Some(extra) = targets.get(1) {
            let fix = "give one target, such as NAMESPACE/NAME";
            return Err(Error::Usage(format!("unexpected argument {extra:?}; {fix}")));
        }
        let text = |name| values.optional_text(name);
        let mut target = targets.first().map(|it| it.parse()).transpose().map_err(Error::Usage)?;
        if let Some(TargetArg::Service { namespace, namespace_may_be_kind: true, .. }) = &mut target
            && text("namespace").is_some()
        {
            *namespace = None;
        }
        let from_pod = text("from").and_then(|text| PodArg::parse(&text));
        let from = text("from").filter(|_| from_pod.is_none());
        let options = Self {
            target,
            namespace: text("namespace"),
            node: text("node").map(|name| name.to_lowercase()),
            from: from.map(|text| text.parse()).transpose().map_err(Error::Usage)?,
            from_pod,
            probe: values.is_on("probe"),
            json: values.choice("output", &[("", false), ("text", false), ("json", true)])?,
            live: values.is_given("live").then(|| values.is_on("live")),
            kubeconfig: text("kubeconfig").map(Into::into),
            context: text("context"),
            impersonate: text("as").map(|user| (user, values.list("as-group"))),
            manifests: values.list("manifests").iter().map(Into::into).collect(),
            cloud_provider: text("cloud-provider"),
            proxy_arguments: halves.next().unwrap_or_default().into(),
            given,
        };
        options.conflict().map_or(Ok(Some(options)), |problem| Err(Error::Usage(problem.into())))
    }

    pub fn flags_of(&self, owner: Owner) -> Vec<(&'static Flag<Owner>, Value)> {
        self.given.iter().filter(|(flag, _)| flag.target == owner).cloned().collect()
    }

    /// The command that asks the same question about one Service.
    pub fn follow_up(&self, command: &str, service: &str) -> String {
        let mut line = format!("{command} {service}");
        for name in ["manifests", "kubeconfig", "context", "as", "as-group", "node", "from"] {
            let values = match self.given.iter().find(|(flag, _)| flag.name == name) {
                Some((_, Value::List(items))) => items.clone(),
                Some((_, value)) => vec![value.to_string()],
                None => continue,
            };
            line.extend(values.iter().map(|value| format!(" --{name} {}", shell_quote(value))));
        }
        if self.live == Some(true) {
            line += " --live";
        }
        let flags =
            self.flags_of(Proxy).into_iter().map(|(f, value)| format!("--{}={value}", f.name));
        for (index, word) in flags.chain(self.proxy_arguments.clone()).enumerate() {
            line += if index == 0 { " -- " } else { " " };
            line += &shell_quote(&word);
        }
        line
    }

    fn conflict(&self) -> Option<&'static str> {
        let has_provider = self.cloud_provider.is_some();
        if (self.kubeconfig.is_some() || self.context.is_some()) && !self.manifests.is_empty() {
            Some("give either --manifests, or --kubeconfig and --context")
        } else if self.impersonate.is_some() && !self.manifests.is_empty() {
            Some("give either --manifests or --as")
        } else if self.impersonate.is_none() && self.given.iter().any(|it| it.0.name == "as-group")
        {
            Some("--as-group needs --as")
        } else if self.probe && self.target.is_none() {
            Some("--probe needs a target")
        } else if let Some(TargetArg::Service { namespace: Some(own), .. }) = &self.target
            && self.namespace.as_ref().is_some_and(|flag| flag != own)
        {
            Some("the target and --namespace name different namespaces")
        } else if !has_provider && !self.flags_of(Controller).is_empty() {
            Some("the cloud's flags need --cloud-provider")
        } else if has_provider && self.target.is_none() {
            Some("--cloud-provider needs a target; for all Services, use controller --dry-run")
        } else {
            None
        }
    }
}

/// The text of `--help`, for a command started as `name`.
pub fn help(name: &str) -> String {
    let group = |title, flags| flags::help(title, flags, |_| None);
    let (own, rest) = FLAGS.split_at(FLAGS.partition_point(|flag| flag.target == Explain));
    let (proxy, cloud) = rest.split_at(rest.partition_point(|flag| flag.target == Proxy));
    format!(
        "Shows where a Service's traffic goes, what is wrong with it, and the fix.\n\n\
         Usage: {name} [TARGET] [FLAGS] [-- THE PROXY'S FLAGS]\n\n\
         TARGET is NAMESPACE/NAME, NAME, svc/NAME, IP:PORT, :NODEPORT or a pod's IP. With\n\
         none, every Service that has a finding is listed.\n\n  \
         {name} shop/web --probe\n  \
         {name} 203.0.113.10:443 --node node-1 --from 198.51.100.7\n\n\
         {}\n{}\n{}\n\
         Exits 0 with an explanation, 1 if nothing fits TARGET, and 2 on an error.\n",
        group("Flags", own),
        group("The proxy's settings [the running proxy's, or its DaemonSet's]", proxy),
        group("To start at the cloud", cloud),
    )
}

/// Who reads a flag. The proxy and the controller know theirs by the same names.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Explain,
    Proxy,
    Controller,
}

impl Owner {
    pub fn has(self, name: &str) -> bool {
        FLAGS.iter().any(|flag| flag.target == self && flag.name == name)
    }
}

#[rustfmt::skip]
pub static FLAGS: &[Flag<Owner>] = &[
    Flag::new("namespace", Text, Explain, "NAME's [the context's], or the list's [all]").short('n'),
    Flag::new("node", Text, Explain, "The node to look from [this host, if one]"),
    Flag::new("from", Text, Explain, "Only this client: pod[/NAME], node, outside, IP"),
    Flag::new("probe", Bool, Explain, "Connect to each frontend and backend"),
    Flag::new("output", Text, Explain, "text or json [text]").short('o'),
    Flag::new("live", Bool, Explain, "Compare with the kernel or HNS [on a node]"),
    Flag::new("kubeconfig", Text, Explain, "[$KUBECONFIG, ~/.kube/config, the pod's]"),
    Flag::new("context", Text, Explain, "The kubeconfig's context [the current one]"),
    Flag::new("as", Text, Explain, "The user to act as"),
    Flag::new("as-group", Repeated, Explain, "A group of that user"),
    Flag::new("manifests", Repeated, Explain, "A file or folder in place of an API server"),
    Flag::new("help", Bool, Explain, "Print this text").short('h'),
    // kubectl's users type it, and it asks for what happens anyway.
    Flag::new("all-namespaces", Bool, Explain, "").short('A'),
    Flag::new("config", Text, Proxy, "Its KubeProxyConfiguration file"),
    Flag::new("cluster-cidr", Text, Proxy, "The pods' CIDR, or one of each family"),
    Flag::new("detect-local-mode", Text, Proxy, "How it recognises a pod"),
    Flag::new("masquerade-all", Bool, Proxy, "It masquerades all traffic to cluster IPs"),
    Flag::new("cloud-provider", Text, Controller, "openstack or azure"),
    Flag::new("cloud-config", Text, Controller, "The controller's cloud settings"),
    Flag::new("cluster-name", Text, Controller, "The controller's [kubernetes]"),
    Flag::new("enable-dynamic-reloading", Bool, Controller, ""),
    Flag::new("cloud-config-secret-name", Text, Controller, ""),
    Flag::new("cloud-config-secret-namespace", Text, Controller, ""),
    Flag::new("cloud-config-key", Text, Controller, ""),
];
