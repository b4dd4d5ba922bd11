//! The `HF_*` variables, read as Python's `huggingface_hub` reads them.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use reqwest::{Url, header::HeaderValue};

pub(crate) const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Which hub to ask, how long to wait for it, and where the cache is.
pub struct Settings {
    pub(crate) endpoint: Url,
    pub(crate) authorization: Option<HeaderValue>,
    pub(crate) cache: PathBuf,
    pub(crate) is_offline: bool,
    /// How long the hub may take to list a model or to describe a file.
    pub metadata_timeout: Duration,
    /// How long a download may go without a byte.
    pub download_timeout: Duration,
    /// The wait before the first retry of a request.
    pub first_backoff: Duration,
}

impl Settings {
    pub fn from_environment() -> Result<Self, String> {
        Self::read(|name| env::var(name).ok())
    }

    /// The folder of the cache.
    pub fn cache(&self) -> &Path {
        &self.cache
    }

    /// `lookup` gives the value of an environment variable.
    pub fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let variables = Variables(&lookup);
        let home = variables.hf_home();
        let cache = variables
            .path("HF_HUB_CACHE")
            .or_else(|| variables.path("HUGGINGFACE_HUB_CACHE"))
            .unwrap_or_else(|| home.join("hub"));
        let token_file = variables
            .path("HF_TOKEN_PATH")
            .unwrap_or_else(|| home.join("token"));
        let token = variables
            .text("HF_TOKEN")
            .or_else(|| variables.text("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| fs::read_to_string(token_file).ok().and_then(trimmed))
            .filter(|_| !variables.is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let is_offline =
            variables.is_true("HF_HUB_OFFLINE") || variables.is_true("TRANSFORMERS_OFFLINE");
        Ok(Self {
            endpoint: variables.endpoint()?,
            authorization: token.as_deref().map(bearer).transpose()?,
            cache,
            is_offline,
            metadata_timeout: variables.timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: variables.timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            first_backoff: Duration::from_secs(1),
        })
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// A blank variable counts as unset.
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).and_then(trimmed)
    }

    fn is_true(&self, name: &str) -> bool {
        let value = self.text(name).unwrap_or_default().to_ascii_lowercase();
        ["1", "on", "yes", "true"].contains(&value.as_str())
    }

    /// Expands `~` and `$NAME`, because a Dockerfile, a unit file and a pod's spec have no shell.
    fn path(&self, name: &str) -> Option<PathBuf> {
        let value = self.text(name)?;
        let home = || Some(self.user_home());
        let expanded = shellexpand::full_with_context_no_errors(&value, home, self.0);
        Some(expanded.into_owned().into())
    }

    fn user_home(&self) -> String {
        self.text("HOME").unwrap_or_else(|| {
            let home = env::home_dir().unwrap_or_else(env::temp_dir);
            home.to_string_lossy().into_owned()
        })
    }

    fn hf_home(&self) -> PathBuf {
        let caches = self
            .path("XDG_CACHE_HOME")
            .unwrap_or_else(|| PathBuf::from(self.user_home()).join(".cache"));
        self.path("HF_HOME")
            .unwrap_or_else(|| caches.join("huggingface"))
    }

    /// The error does not repeat the value, which may hold a password.
    fn endpoint(&self) -> Result<Url, String> {
        let value = self.text("HF_ENDPOINT");
        match Url::parse(value.as_deref().unwrap_or(DEFAULT_ENDPOINT)) {
            Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(url),
            _ => Err("HF_ENDPOINT must be a URL that begins with https:// or http://".to_owned()),
        }
    }

    fn timeout(&self, name: &str) -> Result<Duration, String> {
        let Some(value) = self.text(name) else {
            return Ok(DEFAULT_TIMEOUT);
        };
        match value.parse() {
            Ok(0) => Ok(DEFAULT_TIMEOUT),
            Ok(seconds) => Ok(Duration::from_secs(seconds)),
            Err(_) => Err(format!(
                "{name} is {value:?}, and must be a whole number of seconds"
            )),
        }
    }
}

fn trimmed(value: String) -> Option<String> {
    let value = value.trim();
    (!value.is_empty()).then(|| value.to_owned())
}

fn bearer(token: &str) -> Result<HeaderValue, String> {
    let token = token.replace(['\r', '\n'], "");
    let mut header = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| "the hub token has a control character in it; set HF_TOKEN again")?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Settings, String> {
        Settings::read(|name| {
            let mut all = variables.iter().chain(&[("HOME", "/home/ada")]);
            let (_, value) = all.find(|(key, _)| *key == name)?;
            Some((*value).to_owned())
        })
    }

    #[test]
    fn the_cache_is_where_python_puts_it() {
        let cases: [(&[_], _); 7] = [
            (&[], "/home/ada/.cache/huggingface/hub"),
            (&[("HF_HOME", "")], "/home/ada/.cache/huggingface/hub"),
            (&[("XDG_CACHE_HOME", "/x")], "/x/huggingface/hub"),
            (&[("HF_HOME", "~/hf")], "/home/ada/hf/hub"),
            (&[("HF_HOME", "${A}/$B"), ("A", "/a")], "/a/$B/hub"),
            (&[("HF_HOME", "/h"), ("HUGGINGFACE_HUB_CACHE", "/c")], "/c"),
            (&[("HF_HOME", "/h"), ("HF_HUB_CACHE", "~/c")], "/home/ada/c"),
        ];
        for (variables, cache) in cases {
            assert_eq!(read(variables).unwrap().cache, Path::new(cache));
        }
    }

    #[test]
    fn the_token_comes_from_a_variable_or_else_from_a_file() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("token"), "saved\n").unwrap();
        fs::write(home.path().join("other"), "other\n").unwrap();
        let home = ("HF_HOME", home.path().to_str().unwrap());
        let cases = [
            (("HF_TOKEN", " given\r\n"), Some("Bearer given")),
            (("HUGGING_FACE_HUB_TOKEN", "old"), Some("Bearer old")),
            (("HF_TOKEN", ""), Some("Bearer saved")),
            (("HF_TOKEN_PATH", "$HF_HOME/other"), Some("Bearer other")),
            (("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0"), Some("Bearer saved")),
            (("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True"), None),
        ];
        for (variable, expected) in cases {
            let header = read(&[home, variable]).unwrap().authorization;
            assert_eq!(header, expected.map(HeaderValue::from_static));
        }
    }

    #[test]
    fn timeouts_are_in_seconds() {
        let variables = [
            ("HF_HUB_ETAG_TIMEOUT", "3"),
            ("HF_HUB_DOWNLOAD_TIMEOUT", "7"),
        ];
        let settings = read(&variables).unwrap();
        assert_eq!(settings.metadata_timeout, Duration::from_secs(3));
        assert_eq!(settings.download_timeout, Duration::from_secs(7));
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        for (name, value) in [
            ("HF_ENDPOINT", "mirror.example:8080"),
            ("HF_HUB_ETAG_TIMEOUT", "5s"),
            ("HF_TOKEN", "hf_\u{7}"),
        ] {
            let problem = read(&[(name, value)]).err().unwrap();
            assert!(problem.contains(name), "{problem}");
        }
    }
}
