//! The TLS settings of a client: whom it trusts, and the certificate that it shows.

use std::sync::Arc;

use rustls::{
    ClientConfig,
    client::danger::ServerCertVerifier,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

use crate::verifier::{Roots, Unchecked};

/// Which servers to trust.
#[derive(Clone, Copy)]
pub enum Trust<'a> {
    /// Those that the system's authorities vouch for.
    System,
    /// Those that these certificates, in PEM, vouch for.
    Roots(&'a [u8]),
    Anyone,
}

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("found no certificate in PEM form")]
    NoRoots,
    #[error("this system has no CA certificates; mount a bundle and name it in SSL_CERT_FILE")]
    NoSystemRoots,
    #[error("expected a certificate and an unencrypted key in PEM form")]
    NoIdentity,
    #[error("the key is not the client certificate's")]
    KeyMismatch,
    #[error(transparent)]
    Unusable(#[from] rustls::Error),
}

/// `identity` is a certificate chain and its key, in PEM.
pub fn client_config(trust: Trust<'_>, identity: Option<&[u8]>) -> Result<ClientConfig, TlsError> {
    let verifier: Arc<dyn ServerCertVerifier> = match trust {
        Trust::System => Arc::new(system_roots().ok_or(TlsError::NoSystemRoots)?),
        Trust::Roots(pem) => {
            Arc::new(certificates(pem).and_then(Roots::new).ok_or(TlsError::NoRoots)?)
        }
        Trust::Anyone => Arc::new(Unchecked),
    };
    let builder = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    Ok(match identity.map(certified_key).transpose()? {
        Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
        None => builder.with_no_client_auth(),
    })
}

/// rustls would parse the certificate to check it against the key, and its parser refuses X.509
/// version 1, which `openssl x509 -req` and MicroK8s issue. Judging a client's certificate is the
/// server's job, so this only looks for the public key among its bytes.
fn certified_key(pem: &[u8]) -> Result<CertifiedKey, TlsError> {
    let key = PrivateKeyDer::from_pem_slice(pem).ok();
    let (chain, key) = certificates(pem).zip(key).ok_or(TlsError::NoIdentity)?;
    let key = default_provider().key_provider.load_private_key(key)?;
    let is_in_leaf = |public: &[u8]| chain[0].windows(public.len()).any(|part| part == public);
    if key.public_key().is_some_and(|public| !is_in_leaf(&public)) {
        return Err(TlsError::KeyMismatch);
    }
    Ok(CertifiedKey::new(chain, key))
}

/// Never an empty list.
fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    all.ok().filter(|all| !all.is_empty())
}

#[cfg(not(windows))]
fn system_roots() -> Option<Roots> {
    Roots::new(rustls_native_certs::load_native_certs().certs)
}

/// Like Go, this leaves the judgement to Windows.
#[cfg(windows)]
fn system_roots() -> Option<rustls_platform_verifier::Verifier> {
    rustls_platform_verifier::Verifier::new(default_provider().into()).ok()
}
