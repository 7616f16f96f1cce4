//! Finds the settings of the proxy that the cluster runs.
//!
//! kube-proxy's ConfigMap often outlives kube-proxy, so the DaemonSet that has pods decides which
//! ConfigMap counts, and adds its flags.

use std::{borrow::Cow, io, path::Path};

use kubelane_daemon::files::ReadError;
use kubelane_proxy::config::{self, Command, Config, Os};
use kubelane_source::{Selection, name_of, wire::Listed};

use super::ClusterReader;
use crate::{
    error::Error,
    facts::{ConfigMap, DaemonSet, ProxySettings, text},
    wording::{count, some_of},
};

impl ClusterReader<'_> {
    /// The error says why there are none, as a phrase.
    pub(super) async fn deployed_settings(&self) -> Result<ProxySettings, String> {
        let Ok(ours) = self.of_the_chart::<DaemonSet>().await else {
            return self.guessed_settings().await;
        };
        let stock = Selection::default().within(SYSTEM).labels("k8s-app=kube-proxy");
        let mut stock = self.all::<DaemonSet>(stock).await.unwrap_or_default();
        // One with no flags runs a script, as the one for Windows does, under the same label.
        stock.retain(|set| !set.flags().is_empty());
        let [ours, stock] = [ours, stock].map(|sets| {
            sets.into_iter().filter(|set| set.nodes() > 0).max_by_key(DaemonSet::nodes)
        });
        if let (Some(_), Some(stock)) = (&ours, &stock) {
            let nodes = count(stock.nodes(), "node");
            self.assume(format!("The node runs Kubelane, though kube-proxy is still on {nodes}."));
        }
        match ours.or(stock) {
            Some(set) => self.settings_of(&set).await,
            None => settings_in(&self.config_map(SYSTEM, STOCK).await?),
        }
    }

    async fn settings_of(&self, set: &DaemonSet) -> Result<ProxySettings, String> {
        let (mut flags, name) = (set.flags(), name_of(&set.metadata));
        // The kubelet fills these in, for each node.
        let mut unknown =
            Vec::from_iter(flags.extract_if(.., |it| it.starts_with('-') && it.contains("$(")));
        // Nearly every DaemonSet has this one, and the node is chosen without it.
        unknown.retain(|flag| !flag.starts_with("--hostname-override="));
        let mut paths = flags.iter().zip(flags.iter().skip(1).map(Some).chain([None]));
        let path = paths.find_map(|(flag, next)| match flag.strip_prefix("--config")? {
            "" => next.map(String::as_str),
            rest => rest.strip_prefix('='),
        });
        let mut file = None;
        if let Some(path) = path {
            let elsewhere = || format!("DaemonSet {name} has them in {path}, and in no ConfigMap");
            let (map, key) = set.origin_of(path).ok_or_else(elsewhere)?;
            file = Some(value_of(&self.config_map(name.namespace(), map).await?, key)?);
        }
        let read = |path: &Path| {
            file.ok_or(ReadError::Io { path: path.into(), cause: io::ErrorKind::NotFound.into() })
        };
        match config::parse_with(&flags, Os::Linux, read) {
            Ok(Command::Run(config)) => {
                if !unknown.is_empty() {
                    let flags = some_of(unknown);
                    self.assume(format!(
                        "The proxy acts as without {flags}, which each node fills in."
                    ));
                }
                Ok(ProxySettings { config, found_in: Some(format!("DaemonSet {name}")) })
            }
            Ok(_) => Err(format!("DaemonSet {name} runs no proxy")),
            Err(error) => Err(format!("those of DaemonSet {name} make no sense: {error}")),
        }
    }

    /// The chart has a ConfigMap of its own only if it does not use kube-proxy's.
    async fn guessed_settings(&self) -> Result<ProxySettings, String> {
        let map = match self.of_the_chart::<ConfigMap>().await.unwrap_or_default().pop() {
            Some(map) => map,
            None => self.config_map(SYSTEM, STOCK).await?,
        };
        let (settings, name) = (settings_in(&map)?, name_of(&map.metadata));
        self.assume(format!("The proxy uses ConfigMap {name}, as DaemonSets may not be listed."));
        Ok(settings)
    }

    /// The Linux proxy's objects in any namespace, or as a last resort in the usual one.
    async fn of_the_chart<R: Listed + Clone + 'static>(&self) -> Result<Vec<R>, Error> {
        let labels = "app.kubernetes.io/name=kubelane,app.kubernetes.io/component=proxy";
        let selection = Selection::default().labels(labels);
        match self.all(selection.clone()).await {
            Err(error) if error.is_forbidden() => self.all(selection.within(SYSTEM)).await,
            listed => listed,
        }
    }

    async fn config_map(&self, namespace: &str, name: &str) -> Result<ConfigMap, String> {
        match self.all(Selection::default().within(namespace).named(name)).await {
            Ok(mut maps) => maps.pop().ok_or(format!("there is no ConfigMap {namespace}/{name}")),
            Err(error) if error.is_forbidden() => {
                Err(format!("ConfigMaps in {namespace} may not be listed"))
            }
            Err(error) => Err(kubelane_daemon::logs::chain(&error)),
        }
    }

    async fn all<R: Listed + Clone + 'static>(
        &self,
        selection: Selection,
    ) -> Result<Vec<R>, Error> {
        self.list(selection, |object: Cow<R>| Some(object.into_owned())).await
    }
}

fn settings_in(map: &ConfigMap) -> Result<ProxySettings, String> {
    let name = format!("ConfigMap {}", name_of(&map.metadata));
    let config = Config::of_untrusted_text(KEY, &value_of(map, KEY)?);
    let config = config.map_err(|error| format!("those in {name} make no sense: {error}"))?;
    Ok(ProxySettings { config, found_in: Some(name) })
}

fn value_of(map: &ConfigMap, key: &str) -> Result<String, String> {
    let entry = map.data.iter().find(|entry| entry.key == key);
    let entry =
        entry.ok_or_else(|| format!("ConfigMap {} has no {key}", name_of(&map.metadata)))?;
    Ok(text(&entry.value).into())
}

const SYSTEM: &str = "kube-system";
/// The name and the key that kubeadm and most installers use.
const STOCK: &str = "kube-proxy";
const KEY: &str = "config.conf";
