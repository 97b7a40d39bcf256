//! Kubernetes versions, as EKS names them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// `1.<minor>`
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Version(pub u8);

impl Version {
    pub fn parse(text: &str) -> Option<Version> {
        // Two digits, since 1.3 is what an unquoted 1.30 has become.
        text.strip_prefix("1.").filter(|minor| minor.len() == 2)?.parse().ok().map(Version)
    }

    pub fn next(self) -> Version {
        Version(self.0.saturating_add(1))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}", self.0)
    }
}

impl From<Version> for String {
    fn from(version: Version) -> String {
        version.to_string()
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Version, String> {
        Version::parse(&text).ok_or_else(|| format!("{text:?} is not a Kubernetes version"))
    }
}
