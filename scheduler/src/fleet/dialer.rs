//! Opening connections: to which address, and with which secret and certificates.

use std::{
    error::Error,
    fmt, io, iter,
    net::SocketAddr,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use plimsoll_net::{Authorize, Secret, read_pem};
use plimsoll_proto::worker::v1::worker_client::WorkerClient;
use tonic::{
    Status,
    service::interceptor::InterceptedService,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Uri},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// h2 closes a connection whose unread small frames would fill half its window at 256 bytes each.
/// With the usual window, that is 11,000 tokens, which a GPU can send during one short pause of ours.
const CONNECTION_WINDOW_BYTES: u32 = 256 << 20;

pub(super) type Client = WorkerClient<InterceptedService<Channel, Authorize>>;

/// `HOST:PORT`, with or without `http://` or `https://`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    /// The host's name or address, without the brackets of IPv6.
    pub host: String,
    pub port: u16,
    pub asks_for_tls: bool,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refusal = || format!("{text:?} is not an address; write one like 127.0.0.1:50051");
        let trimmed = text.trim().trim_end_matches('/');
        let (scheme, rest) = trimmed.split_once("://").unwrap_or(("http", trimmed));
        let uri: Uri = format!("http://{rest}").parse().map_err(|_| refusal())?;
        if uri.path() != "/" || !["http", "https"].contains(&scheme) {
            return Err(refusal());
        }
        let host = uri.host().ok_or_else(refusal)?;
        Ok(Self {
            host: host.trim_matches(['[', ']']).to_ascii_lowercase(),
            port: uri.port_u16().ok_or_else(refusal)?,
            asks_for_tls: scheme == "https",
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

impl Address {
    /// `socket_addr` is where to connect, and the certificate there must be for this address's
    /// host.
    pub fn endpoint(
        &self,
        socket_addr: impl fmt::Display,
        tls: Option<ClientTlsConfig>,
    ) -> Result<Endpoint> {
        let endpoint = match tls {
            Some(tls) => Endpoint::from_shared(format!("https://{socket_addr}"))?
                .tls_config(tls.domain_name(self.host.trim_end_matches('.')))?,
            None => Endpoint::from_shared(format!("http://{socket_addr}"))?,
        };
        Ok(endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES))
    }
}

/// The deepest cause of a call's failure, which says the most about a broken connection.
pub(super) fn root_cause(status: &Status) -> String {
    match causes(status).last() {
        Some(cause) => cause.to_string(),
        None => status.message().to_owned(),
    }
}

/// Whether a call failed because nothing listens at its address.
pub(super) fn is_connection_refused(status: &Status) -> bool {
    let mut errors = causes(status).filter_map(|cause| cause.downcast_ref::<io::Error>());
    errors.any(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

fn causes(status: &Status) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(status.source(), |&cause| cause.source())
}

/// A TLS configuration that trusts the authorities in one file, or else the system's. `identity` is
/// the files of a certificate and of its key.
pub fn client_tls(
    authorities: Option<&Path>,
    identity: Option<(&Path, &Path)>,
) -> Result<ClientTlsConfig> {
    let tls = match authorities {
        Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_pem(path)?)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    let Some((certificate, key)) = identity else {
        return Ok(tls);
    };
    Ok(tls.identity(Identity::from_pem(read_pem(certificate)?, read_pem(key)?)))
}

#[derive(Clone, Default, Args)]
#[command(next_help_heading = "Workers")]
pub struct DialOptions {
    /// The secret that the workers ask for. Set the variable: other users can see a flag
    #[arg(
        long,
        env = "PLIMSOLL_WORKER_SECRET",
        value_name = "SECRET",
        hide_env_values = true
    )]
    worker_secret: Option<String>,

    /// Call workers over TLS, and trust the authorities in this PEM file
    #[arg(long, env = "PLIMSOLL_WORKER_TLS_CA", value_name = "FILE")]
    worker_tls_ca: Option<PathBuf>,

    /// A PEM file with the certificate to show to workers
    #[arg(
        long,
        env = "PLIMSOLL_WORKER_TLS_CERT",
        value_name = "FILE",
        requires_all = ["worker_tls_key", "worker_tls_ca"]
    )]
    worker_tls_cert: Option<PathBuf>,

    /// A PEM file with that certificate's private key
    #[arg(
        long,
        env = "PLIMSOLL_WORKER_TLS_KEY",
        value_name = "FILE",
        requires = "worker_tls_cert"
    )]
    worker_tls_key: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Dialer {
    options: DialOptions,
    pub(super) secret: Option<Secret>,
}

impl Dialer {
    /// Checks the TLS files now, so that they do not fail at the first connection.
    pub fn new(options: DialOptions, workers: &[Address]) -> Result<Self> {
        let dialer = Self {
            secret: Secret::from_flag("--worker-secret", options.worker_secret.as_deref())?,
            options,
        };
        for address in workers {
            ensure!(
                !address.asks_for_tls || dialer.options.worker_tls_ca.is_some(),
                "https://{address} needs --worker-tls-ca"
            );
            address
                .endpoint(address, dialer.tls()?)
                .context("cannot use the --worker-tls files")?;
        }
        Ok(dialer)
    }

    /// A dialer for workers that this process starts. The secret keeps other users of the machine
    /// from calling those workers without an API key.
    pub(super) fn with_new_secret() -> Self {
        Self {
            secret: format!("{:032x}", rand::random::<u128>()).parse().ok(),
            options: DialOptions::default(),
        }
    }

    /// The files are read for each connection, so renewed ones are taken up.
    fn tls(&self) -> Result<Option<ClientTlsConfig>> {
        let Some(authorities) = &self.options.worker_tls_ca else {
            return Ok(None);
        };
        let certificate = self.options.worker_tls_cert.as_deref();
        let key = self.options.worker_tls_key.as_deref();
        client_tls(Some(authorities), certificate.zip(key)).map(Some)
    }

    /// The connection fails when the worker has ignored a ping for `worker_timeout`.
    pub(super) async fn connect(
        &self,
        address: &Address,
        socket_addr: SocketAddr,
        worker_timeout: Duration,
    ) -> Result<Client> {
        let endpoint = address
            .endpoint(socket_addr, self.tls()?)?
            .http2_keep_alive_interval(worker_timeout / 2)
            .keep_alive_timeout(worker_timeout);
        Ok(WorkerClient::with_interceptor(
            endpoint.connect().await?,
            Authorize::new(self.secret.as_ref()),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        for (text, shown) in [
            (" http://Workers.default:1/ ", "workers.default:1"),
            ("[::1]:80", "[::1]:80"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
        for text in ["", "host", "host:port", "host:1/v1", "ftp://host:1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
