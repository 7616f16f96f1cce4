//! The real Keystone, Neutron, Octavia and Barbican, started once for a test process.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kubelane_sandbox::Namespace;
use serde_json::Value;
use tempfile::TempDir;
use ureq::{Agent, http::Request};

use crate::{Must, find_program, is_full, process::Process, scratch_dir, wait::poll};

pub struct Rig {
    folder: PathBuf,
    settings: BTreeMap<String, String>,
    agent: Agent,
    /// None for a rig that someone else started, on the machine's loopback.
    own: Option<(Namespace, Process, TempDir)>,
}

impl Rig {
    /// The rig in the folder that `KUBELANE_OPENSTACK_RIG` names, or else one of our own.
    pub fn shared() -> &'static Self {
        static RIG: LazyLock<Result<Rig>> = LazyLock::new(|| {
            env::var_os("KUBELANE_OPENSTACK_RIG")
                .map_or_else(Rig::start, |folder| Rig::attach(folder.into(), None))
        });
        RIG.as_ref().unwrap_or_else(|error| panic!("there is no OpenStack rig: {error:#}"))
    }

    /// A value from the rig's file `env`, such as `SUBNET_V4_ID`.
    #[track_caller]
    pub fn setting(&self, name: &str) -> &str {
        self.settings.get(name).unwrap_or_else(|| panic!("the rig's env has no RIG_{name}"))
    }

    pub fn url(&self, server: Server) -> &str {
        match server {
            Server::Keystone => self.setting("AUTH_URL").trim_end_matches("/v3"),
            Server::Neutron => self.setting("NEUTRON_URL"),
            Server::Octavia => self.setting("OCTAVIA_URL"),
            Server::Barbican => self.setting("BARBICAN_URL"),
        }
    }

    /// Whether Octavia has the real ovn provider.
    pub fn has_ovn(&self) -> bool {
        self.settings.contains_key("OVN_DB")
    }

    /// Runs `ovn-nbctl` on the database that the ovn provider writes to.
    #[track_caller]
    pub fn nbctl(&self, args: &[&str]) -> String {
        let mut command = Command::new(self.setting("OVN_NBCTL"));
        command.arg(format!("--db={}", self.setting("OVN_DB"))).args(args);
        let output = command.output().must("run ovn-nbctl");
        assert!(output.status.success(), "ovn-nbctl {args:?}: {output:?}");
        String::from_utf8_lossy(&output.stdout).into()
    }

    /// What Neutron, Octavia and Barbican logged for the client of this name.
    pub(super) fn access_log(&self, client: &str) -> Vec<String> {
        let log = |server: &Server| {
            let file = self.folder.join(format!("log/{}.access", server.name()));
            fs::read_to_string(file).must("read an access log")
        };
        let text: String = Server::ALL[1..].iter().map(log).collect();
        text.lines().filter(|line| line.ends_with(client)).map(Into::into).collect()
    }

    /// Instructs the stand-in for Octavia's worker.
    pub(super) fn tell_worker(&self, project: &str, knob: &str, value: &str) {
        let file = self.folder.join(format!("worker/{project}.{knob}"));
        let draft = file.with_extension("draft");
        fs::write(&draft, value).and_then(|()| fs::rename(draft, file)).must("set a knob");
    }

    pub(super) fn send(&self, call: &Call) -> Result<Reply> {
        let url = format!("{}{}", self.url(call.server), call.path);
        let request = Request::builder().method(call.method.as_str()).uri(url);
        let request = call.headers.iter().fold(request, |r, (name, value)| r.header(name, value));
        let request = request.body(if call.body.is_null() {
            String::new()
        } else {
            call.body.to_string()
        })?;
        let run = || self.agent.run(request);
        let mut response = match &self.own {
            Some((namespace, ..)) => namespace.enter(run)??,
            None => run()?,
        };
        let text = response.body_mut().read_to_string()?;
        let kept = ["x-subject-token", "etag", "x-openstack-request-id", "location"];
        let header = |name| Some((name, response.headers().get(name)?.to_str().ok()?.into()));
        Ok(Reply {
            status: response.status().as_u16(),
            headers: kept.into_iter().filter_map(header).collect(),
            body: serde_json::from_str(&text).unwrap_or(text.into()),
        })
    }

    fn start() -> Result<Self> {
        let prefix = env::var_os("OPENSTACK_RIG_PREFIX").unwrap_or("/opt/openstack-rig".into());
        ensure!(
            Path::new(&prefix).join("installed").exists(),
            "it is not in {}; run `cargo xtask test openstack` as root, which installs it",
            prefix.display()
        );
        let (namespace, scratch) = (Namespace::new()?, scratch_dir());
        let folder = scratch.path().join("rig");
        // The servers are daemons. In a PID namespace they end with the shell, and it with us.
        let mut command = Command::new(find_program("unshare"));
        command.args(["--pid", "--kill-child", "--mount-proc", "sh", "-c"]);
        command.arg(r#""$0" up "$1" && while sleep 3600; do :; done"#).arg(SCRIPT).arg(&folder);
        command.envs(is_full().then_some(("OPENSTACK_RIG_OVN", "1")));
        let process = Process::start(&namespace, command, &scratch.path().join("log"));
        let ready = || process.log().contains("ready:");
        poll(START_UP, || (ready() || process.exited().is_some()).then_some(()));
        ensure!(ready(), "it did not start:\n{}", process.log_tail());
        Self::attach(folder, Some((namespace, process, scratch)))
    }

    fn attach(folder: PathBuf, own: Option<(Namespace, Process, TempDir)>) -> Result<Self> {
        let file = folder.join("env");
        let text = fs::read_to_string(&file).with_context(|| file.display().to_string())?;
        let pairs = text.lines().filter_map(|l| l.strip_prefix("export RIG_")?.split_once('='));
        let settings = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        let config = Agent::config_builder().proxy(None).max_redirects(0);
        let agent =
            config.http_status_as_error(false).timeout_global(Some(START_UP)).build().into();
        Ok(Self { folder, settings, agent, own })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Server {
    Keystone,
    Neutron,
    Octavia,
    Barbican,
}

impl Server {
    pub(super) const ALL: [Self; 4] =
        [Self::Keystone, Self::Neutron, Self::Octavia, Self::Barbican];

    pub(super) fn name(self) -> &'static str {
        ["keystone", "neutron", "octavia", "barbican"][self as usize]
    }
}

#[derive(Clone, Debug)]
pub struct Call {
    pub server: Server,
    pub method: String,
    /// With the query.
    pub path: String,
    /// Names are in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Value,
}

impl Call {
    /// A login is none.
    pub fn is_write(&self) -> bool {
        self.method != "GET" && self.server != Server::Keystone
    }

    /// The method and the path's nouns: `PUT pools/members`, `GET ports`, or `GET ` for a root.
    pub fn kind(&self) -> String {
        let path = self.path.split('?').next().unwrap_or_default();
        let is_noun = |word: &&str| {
            !["", "lbaas"].contains(word) && !word.contains(|c: char| c.is_ascii_digit())
        };
        format!("{} {}", self.method, path.split('/').filter(is_noun).collect::<Vec<_>>().join("/"))
    }
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    /// A string if it is not JSON.
    pub body: Value,
}

impl Reply {
    pub fn new(status: u16, body: Value) -> Self {
        Self { status, headers: BTreeMap::new(), body }
    }

    /// An error in Octavia's shape.
    pub fn fault(status: u16, message: &str) -> Self {
        Self::new(status, serde_json::json!({"faultcode": "Client", "faultstring": message}))
    }
}

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/openstack/openstack-rig");
const START_UP: Duration = Duration::from_secs(600);
