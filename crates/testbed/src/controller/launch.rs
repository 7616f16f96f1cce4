//! The controller under test, as a child process.

use std::{
    ffi::OsString,
    fs,
    path::PathBuf,
    process::{Command, ExitStatus},
    sync::Arc,
    thread,
};

use kubelane_sandbox::Namespace;
use rustix::process::Signal;
use serde_json::{Deserializer, Value};
use tempfile::TempDir;

use super::{Access, ControlPlane, Link, SecurePort};
use crate::{Must, process::Process, scratch_dir, wait_for};

/// How to start a controller. It can be used more than once, for replicas.
#[derive(Clone)]
pub struct Launch {
    program: PathBuf,
    flags: Vec<String>,
    environment: Vec<(String, OsString)>,
    namespace: Namespace,
    access: Arc<Access>,
    folder: Arc<TempDir>,
}

impl Launch {
    /// Adds `--name=value` or `--name`, in place of an earlier flag of that name.
    pub fn flag(self, flag: impl Into<String>) -> Self {
        let flag = flag.into();
        let mut launch = self.without(flag.split('=').next().unwrap_or_default());
        launch.flags.push(flag);
        launch
    }

    pub fn flags(self, flags: impl IntoIterator<Item: ToString>) -> Self {
        flags.into_iter().fold(self, |launch, flag| launch.flag(flag.to_string()))
    }

    pub fn without(mut self, name: &str) -> Self {
        self.flags.retain(|flag| flag.split('=').next() != Some(name));
        self
    }

    /// The process inherits no variable from the test.
    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Writes a file and passes it as `--cloud-config`.
    pub fn cloud_config(self, text: impl AsRef<[u8]>) -> Self {
        let path = self.write("cloud-config", text);
        self.flag(format!("--cloud-config={}", path.display()))
    }

    /// Replaces, in one step, a file in the folder that is the process's home and working folder.
    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) -> PathBuf {
        let [draft, path] = [".draft", name].map(|name| self.folder.path().join(name));
        fs::write(&draft, text).and_then(|()| fs::rename(draft, &path)).must("write a file");
        path
    }

    /// Turns leader election on, with times that are short but allow for a busy machine.
    pub fn elected(self) -> Self {
        self.flags([
            "--leader-elect=true",
            "--leader-elect-lease-duration=6s",
            "--leader-elect-renew-deadline=5s",
            "--leader-elect-retry-period=250ms",
        ])
    }

    /// Returns at once.
    pub fn start(&self) -> Controller {
        let (link, folder) = (Link::new(&self.namespace, &self.access), scratch_dir());
        let port = SecurePort::new(&self.namespace);
        let process = self.spawn(&link, &port, &folder);
        Controller { process, link, port, launch: self.clone(), folder }
    }

    /// Runs it with `--dry-run`, and gives the exit code and all that it printed.
    #[track_caller]
    pub fn dry_run(&self) -> (i32, String) {
        let controller = self.clone().flag("--dry-run").start();
        (controller.wait().code().expect("no signal ends a dry run"), controller.log())
    }

    /// The exit code of a dry run, and its plan as JSON.
    #[track_caller]
    pub fn plan(&self) -> (i32, Value) {
        let (code, output) = self.clone().flag("--output=json").dry_run();
        // Log lines may stand before and after it.
        let start = format!("\n{output}").find("\n{");
        let plan = start.and_then(|at| Deserializer::from_str(&output[at..]).into_iter().next());
        let Some(Ok(plan)) = plan else { panic!("the dry run printed no plan:\n{output}") };
        (code, plan)
    }

    pub(super) fn new(program: PathBuf, plane: &ControlPlane) -> Self {
        Self {
            program,
            flags: vec!["--default-class".into(), "--leader-elect=false".into()],
            environment: Vec::new(),
            namespace: plane.namespace.clone(),
            access: plane.access.clone(),
            folder: scratch_dir().into(),
        }
    }

    fn spawn(&self, link: &Link, port: &SecurePort, logs: &TempDir) -> Process {
        let mut command = Command::new(&self.program);
        command.arg("controller").arg("--kubeconfig").arg(link.kubeconfig());
        command.args(port.flags());
        command.args(&self.flags).current_dir(self.folder.path());
        command.env_clear().env("HOME", self.folder.path()).envs(self.environment.iter().cloned());
        Process::start(&self.namespace, command, &logs.path().join("log"))
    }
}

/// Killed when dropped. If the test is failing then, the end of its log is shown.
pub struct Controller {
    process: Process,
    /// Its own way to the API server.
    pub link: Link,
    port: SecurePort,
    launch: Launch,
    folder: TempDir,
}

impl Controller {
    /// Waits until it has read the cluster and its settings. It need not lead.
    #[track_caller]
    pub fn wait_until_ready(&self) {
        self.wait_for("the controller to be ready", || self.get("/readyz").filter(|r| r.0 == 200));
    }

    /// Waits until it leads and has nothing due or under way; a Service that waits for a retry
    /// does not count. It may not have heard of the latest change yet, so first wait for an effect.
    #[track_caller]
    pub fn settle(&self) {
        self.wait_for("the controller to have nothing to do", || self.port.is_idle().then_some(()));
    }

    /// The status and body of an HTTPS GET; `None` if nothing answers.
    pub fn get(&self, path: &str) -> Option<(u16, String)> {
        self.port.get(path)
    }

    /// The sum of a metric's samples, 0 if it has none. `name{a="b"}` takes those with that label.
    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        self.wait_for("the metrics port to answer", || self.port.metric(name))
    }

    /// `kill -9`.
    pub fn kill(&self) {
        self.process.kill();
    }

    /// Sends SIGTERM, and waits for the exit.
    #[track_caller]
    pub fn terminate(&self) -> ExitStatus {
        self.process.signal(Signal::TERM);
        self.wait()
    }

    /// Holds the process still while `work` runs.
    pub fn paused<T>(&self, work: impl FnOnce() -> T) -> T {
        self.process.paused(work)
    }

    /// Kills the process if it still runs, and starts another that adds to the same log.
    pub fn restart(&mut self) {
        self.kill();
        self.process = self.launch.spawn(&self.link, &self.port, &self.folder);
    }

    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        self.process.wait()
    }

    pub fn exited(&self) -> Option<ExitStatus> {
        self.process.exited()
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Waits for a line that holds all of `words`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&self, words: &[&str]) -> String {
        self.process.wait_for_log(words)
    }

    #[track_caller]
    fn wait_for<T>(&self, what: &str, mut check: impl FnMut() -> Option<T>) -> T {
        wait_for(what, || {
            assert_eq!(self.exited(), None, "the controller exited");
            check()
        })
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if thread::panicking() {
            let (flags, log) = (self.launch.flags.join(" "), self.process.log_tail());
            eprintln!("--- controller {flags}\n{log}\n---");
        }
    }
}
