//! Writes an image of one layer as an OCI archive. The same image gives the same bytes.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    io::Write,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use super::Target;

pub struct Image<'a> {
    pub name: &'static str,
    pub tag: String,
    pub target: Target,
    /// How to run it.
    pub config: Value,
    pub files: Files<'a>,
}

/// By path. The folders follow from the paths.
pub type Files<'a> = BTreeMap<String, Entry<'a>>;

pub enum Entry<'a> {
    File(Cow<'a, [u8]>),
    Program(&'a [u8]),
    Link(&'static str),
}

impl Image<'_> {
    pub fn archive(&self) -> Result<Vec<u8>> {
        let Self { name, tag, target: Target { os, architecture, .. }, .. } = self;
        let mut files = Files::new();
        // Registries' clients compress the layer as they push it.
        let (layer, layer_path) = add_blob(&mut files, "layer.v1.tar", tar(&self.files)?)?;
        // With no `os.version`, containerd takes a Windows image on every release of Windows.
        let config = json!({
            "os": os, "architecture": architecture, "created": EPOCH, "config": self.config,
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
            "history": [{"created": EPOCH, "created_by": "cargo xtask dist"}],
        });
        let (config, config_path) = add_blob(&mut files, "config.v1+json", bytes(&config))?;
        let manifest = json!({
            "schemaVersion": 2, "mediaType": format!("{MEDIA}.manifest.v1+json"),
            "config": config, "layers": [layer],
        });
        let (mut manifest, _) = add_blob(&mut files, "manifest.v1+json", bytes(&manifest))?;
        manifest["platform"] = json!({"os": os, "architecture": architecture});
        manifest["annotations"] = json!({
            // The name under which a kubelet looks for `name:tag`.
            "io.containerd.image.name": format!("docker.io/library/{name}:{tag}"),
            "org.opencontainers.image.ref.name": tag,
        });
        let index = json!({
            "schemaVersion": 2, "mediaType": format!("{MEDIA}.index.v1+json"),
            "manifests": [manifest],
        });
        let for_docker_load = json!([
            {"Config": config_path, "Layers": [layer_path], "RepoTags": [format!("{name}:{tag}")]},
        ]);
        for (path, document) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", index),
            ("manifest.json", for_docker_load),
        ] {
            files.insert(path.into(), Entry::File(bytes(&document).into()));
        }
        tar(&files)
    }
}

/// Returns the blob's descriptor and path.
fn add_blob(files: &mut Files, kind: &str, blob: Vec<u8>) -> Result<(Value, String)> {
    let (sum, size) = (sha256(&blob)?, blob.len());
    let path = format!("blobs/sha256/{sum}");
    files.insert(path.clone(), Entry::File(blob.into()));
    let (media, digest) = (format!("{MEDIA}.{kind}"), format!("sha256:{sum}"));
    Ok((json!({"mediaType": media, "digest": digest, "size": size}), path))
}

/// Everything is root's, readable by all, and dated [`EPOCH`].
fn tar(files: &Files) -> Result<Vec<u8>> {
    let mut builder = Builder::new(Vec::new());
    let mut append = |path: &str, kind, mode, data: &[u8], link: Option<&str>| {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(data.len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        link.map_or(Ok(()), |link| header.set_link_name(link))?;
        builder.append_data(&mut header, path, data)
    };
    let folders = files.keys().flat_map(|path| path.match_indices('/').map(|(at, _)| &path[..=at]));
    for folder in BTreeSet::from_iter(folders) {
        append(folder, EntryType::Directory, 0o755, &[], None)?;
    }
    for (path, entry) in files {
        match entry {
            Entry::File(data) => append(path, EntryType::Regular, 0o644, data, None),
            Entry::Program(data) => append(path, EntryType::Regular, 0o755, data, None),
            Entry::Link(to) => append(path, EntryType::Symlink, 0o777, &[], Some(to)),
        }?;
    }
    Ok(builder.into_inner()?)
}

fn bytes(document: &Value) -> Vec<u8> {
    document.to_string().into()
}

/// xtask is built without optimisation, where a hashing crate would crawl.
fn sha256(blob: &[u8]) -> Result<String> {
    let child = Command::new("sha256sum").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.context("starting sha256sum")?;
    child.stdin.take().expect("it was piped").write_all(blob).context("feeding sha256sum")?;
    let mut output = child.wait_with_output()?;
    ensure!(output.status.success(), "sha256sum ended with {}", output.status);
    output.stdout.truncate(64);
    Ok(String::from_utf8(output.stdout)?)
}

const MEDIA: &str = "application/vnd.oci.image";
const EPOCH: &str = "1970-01-01T00:00:00Z";
