//! `cloud.conf` and the files it names, read into one value.

mod balancer;
mod clouds;
mod connection;
mod gcfg;
mod section;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use balancer::{ContainerStore, Placement, Settings};
pub use connection::Connection;
pub(crate) use connection::{Identity, Named, Scope};
use kubelane_controller::CloudConfig;
use kubelane_daemon::flags::closest;
pub use kubelane_rest::settings::ConfigError;

use self::{clouds::Search, gcfg::Block, section::Section};

/// Holds what the CA, certificate and key files hold too, so a change to any makes it unequal.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub connection: Connection,
    pub load_balancer: Settings,
    pub classes: BTreeMap<String, Placement>,
    /// Settings that have no effect, or probably not the one meant.
    pub warnings: Vec<String>,
}

impl Config {
    pub fn load(source: &CloudConfig) -> Result<Self, ConfigError> {
        let name = source.to_string();
        Self::parse(&name, &source.read().map_err(|error| ConfigError::new(&name, None, error))?)
    }

    /// `name` stands for the text in errors.
    pub fn parse(name: &str, text: &str) -> Result<Self, ConfigError> {
        Self::parse_with(name, text, &Search::of_this_process())
    }

    fn parse_with(name: &str, text: &str, search: &Search) -> Result<Self, ConfigError> {
        let blocks = gcfg::parse(text).map_err(|(line, why)| ConfigError::new(name, line, why))?;
        let mut warnings: Vec<_> = blocks.iter().filter_map(|block| ignored(name, block)).collect();
        let section = |title: &'static str, subsection: Option<&str>| {
            let own = |block: &&Block| block.is(title) && block.subsection.as_deref() == subsection;
            Section::new(name, title, blocks.iter().filter(own).flat_map(|block| &block.entries))
        };

        let mut global = section(GLOBAL, None);
        clouds::fill(&mut global, search)?;
        let mut connection = Connection::read(&mut global)?;
        warnings.extend(global.finish());
        let timeout = section(METADATA, None).duration("request-timeout")?;
        if let Some(timeout) = timeout.filter(|timeout| !timeout.is_zero()) {
            connection.http.timeout = timeout;
        }

        let mut balancer = section(LOAD_BALANCER, None);
        let load_balancer = Settings::read(&mut balancer)?;
        warnings.extend(balancer.finish());

        let names = blocks.iter().filter(|block| block.is(CLASS));
        let names: BTreeSet<_> = names.filter_map(|block| block.subsection.as_deref()).collect();
        let mut classes = BTreeMap::new();
        for name in names {
            let mut class = section(CLASS, Some(name));
            classes.insert(name.to_owned(), Placement::read(&mut class)?);
            warnings.extend(class.finish());
        }
        let warnings = warnings.iter().map(ToString::to_string).collect();
        Ok(Self { connection, load_balancer, classes, warnings })
    }
}

/// Other programs' sections pass silently, but not one that was probably meant for us.
fn ignored(file: &str, block: &Block) -> Option<ConfigError> {
    let like = closest(&block.name, [GLOBAL, LOAD_BALANCER, CLASS].into_iter())?;
    let form = match like {
        CLASS if block.is(like) && block.subsection.is_some() => return None,
        CLASS => format!("[{CLASS} \"name\"]"),
        _ if block.is(like) && block.subsection.is_none() => return None,
        _ => format!("[{like}]"),
    };
    Some(ConfigError::new(
        file,
        block.line,
        format!("this section is ignored; did you mean {form}?"),
    ))
}

/// Another name for [`Settings`].
pub type LoadBalancerSettings = Settings;

const GLOBAL: &str = "Global";
const LOAD_BALANCER: &str = "LoadBalancer";
const CLASS: &str = "LoadBalancerClass";
const METADATA: &str = "Metadata";
