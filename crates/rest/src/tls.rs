//! Whom we trust, and the certificate that we show.

use kubelane_https::{TlsError, Trust, client_config};
use rustls::ClientConfig;

use crate::Secret;

/// The contents of the files, in PEM, so that a changed file makes an unequal value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    /// Replaces the system's roots.
    pub ca: Option<Secret>,
    /// A certificate chain and its key.
    pub identity: Option<Secret>,
    pub insecure: bool,
}

impl Tls {
    /// Tells what is wrong with the certificates and the key, without connecting.
    pub fn check(&self) -> Result<(), String> {
        // The system's roots are not needed until an HTTPS server is called.
        self.with_trust(self.roots().unwrap_or(Trust::Anyone)).map(drop)
    }

    pub(crate) fn config(&self) -> Result<ClientConfig, String> {
        let checked = self.roots().unwrap_or(Trust::System);
        self.with_trust(if self.insecure { Trust::Anyone } else { checked })
    }

    fn roots(&self) -> Option<Trust<'_>> {
        self.ca.as_ref().map(|pem| Trust::Roots(pem.expose().as_bytes()))
    }

    fn with_trust(&self, trust: Trust<'_>) -> Result<ClientConfig, String> {
        let identity = self.identity.as_ref().map(|pem| pem.expose().as_bytes());
        client_config(trust, identity).map_err(|error| match error {
            TlsError::NoSystemRoots => format!("{error}, or in the cloud's settings"),
            _ => error.to_string(),
        })
    }
}
