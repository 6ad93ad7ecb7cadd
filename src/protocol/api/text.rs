//! Text that need not be UTF-8.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// An argument, path or value: a JSON string, or `{"base64": "…"}` when it is not UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "Written", try_from = "Written")]
pub struct Text(pub OsString);

/// A string, or the base64 of bytes that are not UTF-8.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged, deny_unknown_fields, expecting = "expected a string or {\"base64\": \"…\"}")]
enum Written {
    Utf8(String),
    Bytes { base64: String },
}

impl utoipa::PartialSchema for Text {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        Written::schema()
    }
}

impl ToSchema for Text {}

impl Text {
    /// The bytes, as the kernel gets them.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl From<Text> for Written {
    fn from(text: Text) -> Self {
        match text.0.into_string() {
            Ok(utf8) => Self::Utf8(utf8),
            Err(bytes) => Self::Bytes { base64: STANDARD.encode(bytes.as_bytes()) },
        }
    }
}

impl TryFrom<Written> for Text {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        match written {
            Written::Utf8(utf8) => Ok(utf8.into()),
            Written::Bytes { base64 } => {
                STANDARD.decode(base64).map(Self::from).map_err(|error| format!("bad base64: {error}"))
            }
        }
    }
}

impl From<Vec<u8>> for Text {
    fn from(bytes: Vec<u8>) -> Self {
        Self(OsString::from_vec(bytes))
    }
}

macro_rules! text_from {
    ($($type:ty),*) => {$(
        impl From<$type> for Text {
            fn from(text: $type) -> Self {
                Self(text.into())
            }
        }
    )*};
}
text_from!(&str, String, &OsStr, OsString, PathBuf);

impl AsRef<std::path::Path> for Text {
    fn as_ref(&self) -> &std::path::Path {
        self.0.as_ref()
    }
}
