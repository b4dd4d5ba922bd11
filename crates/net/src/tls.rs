//! A server's certificate, which is read again when its files change.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use tokio_rustls::rustls::{
    RootCertStore, ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "TLS")]
pub struct TlsOptions {
    /// Serve with TLS: a PEM file with the certificate, followed by any intermediate ones
    #[arg(
        long,
        visible_alias = "ssl-certfile",
        env = "PLIMSOLL_TLS_CERT",
        value_name = "FILE",
        requires = "tls_key"
    )]
    tls_cert: Option<PathBuf>,

    /// A PEM file with the certificate's private key
    #[arg(
        long,
        visible_alias = "ssl-keyfile",
        env = "PLIMSOLL_TLS_KEY",
        value_name = "FILE",
        requires = "tls_cert"
    )]
    tls_key: Option<PathBuf>,

    /// Take only clients with a certificate from an authority in this PEM file
    #[arg(
        long,
        env = "PLIMSOLL_TLS_CLIENT_CA",
        value_name = "FILE",
        requires = "tls_cert"
    )]
    tls_client_ca: Option<PathBuf>,
}

impl TlsOptions {
    pub fn is_on(&self) -> bool {
        self.tls_cert.is_some()
    }

    pub fn checks_clients(&self) -> bool {
        self.tls_client_ca.is_some()
    }

    /// Loads the certificate, or returns `None` if TLS is off. `protocol` is the ALPN name of the
    /// protocol that the port speaks.
    pub fn load(&self, protocol: &'static str) -> Result<Option<ServerTls>> {
        if !self.is_on() {
            return Ok(None);
        }
        let files = self.read_files()?;
        Ok(Some(ServerTls {
            config: server_config(&files, protocol)?,
            options: self.clone(),
            protocol,
            files,
        }))
    }

    fn read_files(&self) -> Result<PemFiles> {
        let read = |path: &Option<PathBuf>| match path {
            Some(path) => read_pem(path),
            None => Ok(Vec::new()),
        };
        Ok(PemFiles {
            certificate_chain: read(&self.tls_cert)?,
            private_key: read(&self.tls_key)?,
            client_ca: read(&self.tls_client_ca)?,
        })
    }
}

/// The contents of the files that the TLS flags name.
#[derive(PartialEq)]
struct PemFiles {
    certificate_chain: Vec<u8>,
    private_key: Vec<u8>,
    /// This is empty if clients need no certificate.
    client_ca: Vec<u8>,
}

pub struct ServerTls {
    pub(crate) config: Arc<ServerConfig>,
    options: TlsOptions,
    protocol: &'static str,
    files: PemFiles,
}

impl ServerTls {
    /// Loads a renewed certificate. If the files are half written or invalid, the previous
    /// certificate stays in use.
    pub(crate) fn reload_if_changed(&mut self) {
        let Ok(files) = self.options.read_files() else {
            return;
        };
        if files == self.files {
            return;
        }
        match server_config(&files, self.protocol) {
            Ok(config) => self.config = config,
            Err(error) => tracing::warn!("keeping the last certificate: {error:#}"),
        }
        self.files = files;
    }
}

/// Reads a PEM file, and drops any byte-order mark.
pub fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let marker = b"-----BEGIN ";
    let is_pem = text.windows(marker.len()).any(|window| window == marker);
    ensure!(
        is_pem,
        "{} is not a PEM file: it has no -----BEGIN line",
        path.display()
    );
    Ok(text.to_vec())
}

fn parse_certificates(pem: &[u8], flag: &str) -> Result<Vec<CertificateDer<'static>>> {
    let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    match parsed {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(anyhow!("the file of {flag} has no sound certificate")),
    }
}

fn server_config(files: &PemFiles, protocol: &str) -> Result<Arc<ServerConfig>> {
    // The parser's error is dropped, because it may quote the private key.
    let key = PrivateKeyDer::from_pem_slice(&files.private_key).map_err(|_| {
        anyhow!("the file of --tls-key has no private key, or only an encrypted one")
    })?;
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ServerConfig::builder_with_provider(Arc::clone(&provider))
        .with_safe_default_protocol_versions()?;
    let builder = if files.client_ca.is_empty() {
        builder.with_no_client_auth()
    } else {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(parse_certificates(&files.client_ca, "--tls-client-ca")?);
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build()?;
        builder.with_client_cert_verifier(verifier)
    };
    let chain = parse_certificates(&files.certificate_chain, "--tls-cert")?;
    let mut config = builder
        .with_single_cert(chain, key)
        .context("--tls-cert and --tls-key cannot be used together")?;
    config.alpn_protocols = vec![protocol.into()];
    Ok(config.into())
}
