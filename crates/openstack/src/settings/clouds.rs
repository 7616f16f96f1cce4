//! Fills `[Global]` from `clouds.yaml`, with `secure.yaml` over it and a profile under it.

use std::{
    env,
    path::{Path, PathBuf},
};

use kubelane_controller::{CloudConfig, read_text};
use kubelane_rest::settings::{Data, Node};

use super::{
    ConfigError,
    section::{Section, Setting},
};

/// Where the files are looked for, and which entry is taken, unless `cloud.conf` says.
#[derive(Default)]
pub struct Search {
    pub file: Option<PathBuf>,
    pub cloud: Option<String>,
    pub folders: Vec<PathBuf>,
}

impl Search {
    pub fn of_this_process() -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let own = env::home_dir().map(|home| home.join(".config/openstack"));
        Self {
            file: variable("OS_CLIENT_CONFIG_FILE").map(Into::into),
            cloud: variable("OS_CLOUD"),
            folders: [Some(".".into()), own, Some("/etc/openstack".into())]
                .into_iter()
                .flatten()
                .collect(),
        }
    }

    fn find(&self, first: Option<&Path>, stem: &str) -> Option<PathBuf> {
        let folders = first.into_iter().chain(self.folders.iter().map(PathBuf::as_path));
        let mut paths = folders
            .flat_map(|folder| ["yaml", "yml"].map(|end| folder.join(format!("{stem}.{end}"))));
        paths.find(|path| path.exists())
    }
}

pub fn fill(global: &mut Section, search: &Search) -> Result<(), ConfigError> {
    let (path, name) = (global.text("clouds-file")?, global.text("cloud")?);
    if global.flag("use-clouds")? != Some(true) {
        for key in ["clouds-file", "cloud"] {
            if global.is_set(key) {
                global.warn(key, "has no effect without use-clouds = true");
            }
        }
        return Ok(());
    }
    let path =
        path.map(PathBuf::from).or(search.file.clone()).or_else(|| search.find(None, "clouds"));
    let problem = "is true, but no clouds.yaml was found; name it in clouds-file";
    let path = path.ok_or_else(|| global.fault("use-clouds", problem))?;
    let cloud = Cloud::read(&path, name.as_ref().or(search.cloud.as_ref()), search)?;

    let has_domain =
        ["domain_id", "domain_name"].iter().any(|key| cloud.find(&["auth", key]).is_some());
    for (key, field) in AUTH {
        let mut setting = cloud.setting(&["auth", field])?;
        if key == "domain-id" && !has_domain {
            setting = cloud.setting(&["auth", "default_domain"])?;
        }
        if name.is_none() && global.is_set(key) {
            continue;
        }
        let value = setting.as_ref().and_then(|setting| setting.value.clone());
        let old = global.replace(key, setting);
        if let Some(old) = old.filter(|old| old.value != value && old.value.as_deref() != Some(""))
        {
            global
                .warnings
                .push(old.fault("is ignored: as cloud is set, clouds.yaml gives the whole login"));
        }
    }
    for (key, path) in OTHERS {
        if !global.is_set(key) {
            global.replace(key, cloud.setting(path)?);
        }
    }
    let unchecked = |setting: &Setting| {
        setting
            .value
            .as_ref()
            .is_some_and(|text| ["false", "no", "off"].contains(&text.to_lowercase().as_str()))
    };
    if let Some(verify) = cloud.setting(&["verify"])?.filter(unchecked)
        && !global.is_set("tls-insecure")
    {
        global.warnings.push(verify.fault("is ignored; cloud.conf has tls-insecure for that"));
    }
    Ok(())
}

/// One cloud's entries in each file, the strongest first.
struct Cloud(Vec<(String, Node)>);

impl Cloud {
    fn read(path: &Path, name: Option<&String>, search: &Search) -> Result<Self, ConfigError> {
        let (file, clouds) = read_entries(path, "clouds")?;
        let names: Vec<_> =
            clouds.entries().unwrap_or_default().iter().map(|(name, _)| name.as_str()).collect();
        let fault = |problem: &str| {
            ConfigError::new(&file, clouds.line, format!("{problem}: {}", names.join(", ")))
        };
        let name = match (name, &names[..]) {
            (Some(name), _) => name.as_str(),
            (None, [only]) => only,
            (None, []) => {
                return Err(ConfigError::new(&file, clouds.line, "has no entry under clouds"));
            }
            (None, _) => return Err(fault("set cloud in cloud.conf, or OS_CLOUD, to one of")),
        };
        let mut cloud = Self(Vec::new());
        if let Some(path) = search.find(path.parent(), "secure") {
            let (file, secure) = read_entries(&path, "clouds")?;
            cloud.0.extend(secure.get(name).map(|entry| (file, entry.clone())));
        }
        cloud.0.extend(clouds.get(name).map(|entry| (file.clone(), entry.clone())));
        if cloud.0.is_empty() {
            return Err(fault(&format!("has no cloud {name:?}, only these")));
        }
        if let Some(profile) = cloud.setting(&["profile"])?.or(cloud.setting(&["cloud"])?) {
            let missing = || profile.fault("names no entry of clouds-public.yaml");
            let path = search.find(path.parent(), "clouds-public").ok_or_else(missing)?;
            let (file, public) = read_entries(&path, "public-clouds")?;
            let entry =
                profile.value.as_ref().and_then(|name| public.get(name)).ok_or_else(missing)?;
            cloud.0.push((file, entry.clone()));
        }
        for (file, entry) in &cloud.0 {
            if let Some(node) = [Some(entry), entry.get("auth")]
                .into_iter()
                .flatten()
                .find(|node| node.entries().is_none())
            {
                return Err(ConfigError::new(
                    file,
                    node.line,
                    "expected keys and values under this",
                ));
            }
        }
        Ok(cloud)
    }

    fn find(&self, path: &[&str]) -> Option<(&String, &Node)> {
        self.0.iter().find_map(|(file, entry)| {
            let node = path.iter().try_fold(entry, |node, key| node.get(key))?;
            let empty = matches!(&node.data, Data::Text(text) if text.is_empty());
            (!empty && !matches!(node.data, Data::Null)).then_some((file, node))
        })
    }

    fn setting(&self, path: &[&str]) -> Result<Option<Setting>, ConfigError> {
        let Some((file, node)) = self.find(path) else { return Ok(None) };
        let (file, key) = (file.clone(), path.join("."));
        let Data::Text(text) = &node.data else {
            return Err(ConfigError::new(
                &file,
                node.line,
                format!("{key} must be text; put it in quotes"),
            ));
        };
        Ok(Some(Setting {
            file,
            line: node.line,
            key,
            value: Some(text.clone()),
            cut_short: false,
        }))
    }
}

/// The file's name, and what it holds under `key`.
fn read_entries(path: &Path, key: &str) -> Result<(String, Node), ConfigError> {
    let file = path.display().to_string();
    let text = read_text(path, CloudConfig::LIMIT)
        .map_err(|error| ConfigError::new(&file, None, error))?;
    let root = Node::parse(&file, &text)?;
    match root.get(key) {
        Some(entries) if entries.entries().is_some() => Ok((file, entries.clone())),
        None if matches!(root.data, Data::Null) => Ok((file, root)),
        other => {
            let problem = format!("expected {key}: with an entry for each cloud under it");
            Err(ConfigError::new(&file, other.unwrap_or(&root).line, problem))
        }
    }
}

/// Keys of `[Global]`, and their names under `auth`.
const AUTH: [(&str, &str); 16] = [
    ("auth-url", "auth_url"),
    ("user-id", "user_id"),
    ("username", "username"),
    ("password", "password"),
    ("token", "token"),
    ("tenant-id", "project_id"),
    ("tenant-name", "project_name"),
    ("domain-id", "domain_id"),
    ("domain-name", "domain_name"),
    ("user-domain-id", "user_domain_id"),
    ("user-domain-name", "user_domain_name"),
    ("tenant-domain-id", "project_domain_id"),
    ("tenant-domain-name", "project_domain_name"),
    ("application-credential-id", "application_credential_id"),
    ("application-credential-name", "application_credential_name"),
    ("application-credential-secret", "application_credential_secret"),
];

/// These only ever fill a key that is empty, the first that is set.
const OTHERS: [(&str, &[&str]); 7] = [
    ("trust-id", &["auth", "trust_id"]),
    ("region", &["region_name"]),
    ("os-endpoint-type", &["endpoint_type"]),
    ("os-endpoint-type", &["interface"]),
    ("ca-file", &["cacert"]),
    ("cert-file", &["cert"]),
    ("key-file", &["key"]),
];
