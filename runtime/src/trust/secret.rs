//! The shared secret, and the proofs that are made with it.

use super::HIDDEN;
use super::file::{self, Readers, invalid};
use crate::error::{Error, Result};
use hmac::{Hmac, KeyInit, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::Sha256;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use zeroize::Zeroizing;

const MIN_LEN: usize = 32;
const MAX_LEN: usize = 1024;
const MAX_FILE: usize = 8 << 10;
const REMEDY: &str = "make one with `openssl rand -hex 32`";

pub(crate) type Nonce = [u8; 16];
pub(crate) type Proof = [u8; 32];

/// What a proof is for. One that is made for one role is worthless for another, so a side's own
/// words cannot be played back to it.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// A dialler's first word. It can be replayed, so it earns a challenge and nothing else.
    Claim = 1,
    Listener = 2,
    Dialler = 3,
}

pub(crate) fn nonce() -> Result<Nonce> {
    let mut nonce = Nonce::default();
    // Up to 256 bytes come whole.
    rustix::io::retry_on_intr(|| getrandom(&mut nonce, GetRandomFlags::empty()))
        .map_err(|cause| Error::system("get random bytes", cause))?;
    Ok(nonce)
}

/// What both ends of a connection prove that they know: one line of 32 to 1,024 printable ASCII
/// characters. It never travels to a peer, is hidden from `Debug` and `Serialize`, and is wiped
/// when its last clone is dropped.
#[derive(Clone)]
pub struct Secret(Arc<Keyed>);

struct Keyed {
    text: Zeroizing<String>,
    mac: Hmac<Sha256>,
}

impl Secret {
    /// White space around the text, such as a line ending, is not part of the secret.
    pub fn new(text: impl AsRef<[u8]>) -> Result<Self> {
        Self::from_text(&file::decode(text.as_ref()))
    }

    /// Reads a file such as `openssl rand -hex 32` writes. One that others can read is refused.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let secret = file::read(path, Readers::Owner, MAX_FILE).and_then(|it| Self::from_text(&it));
        secret.map_err(|error| error.about(format_args!("the secret file {path:?}")))
    }

    fn from_text(text: &str) -> Result<Self> {
        let text = text.trim();
        let is_plain = |letter: char| letter.is_ascii_graphic() || " \r\n".contains(letter);
        let fault = match text.len() {
            // In random bytes, nothing tells a line ending from a part of the secret.
            _ if !text.chars().all(is_plain) => "is not printable ASCII".into(),
            _ if text.contains(['\r', '\n']) => "has more than one line".into(),
            0 => "is empty".into(),
            1..MIN_LEN => format!("is too short, with fewer than {MIN_LEN} characters"),
            MIN_LEN..=MAX_LEN => {
                let mac = Hmac::new_from_slice(text.as_bytes()).expect("HMAC takes any key");
                return Ok(Self(Arc::new(Keyed { text: Zeroizing::new(text.into()), mac })));
            }
            _ => format!("is too long, with more than {MAX_LEN} characters"),
        };
        Err(invalid(format_args!("the secret {fault}; {REMEDY}")))
    }

    /// Only for handing it to a daemon.
    pub(crate) fn expose(&self) -> Zeroizing<String> {
        self.0.text.clone()
    }

    fn mac(&self, role: Role, transcript: &[u8]) -> Hmac<Sha256> {
        let mac = self.0.mac.clone().chain_update(b"verbring proof").chain_update([role as u8]);
        mac.chain_update(transcript)
    }

    pub(crate) fn prove(&self, role: Role, transcript: &[u8]) -> Proof {
        self.mac(role, transcript).finalize().into_bytes().into()
    }

    /// In constant time. `proof` is a whole one, or its first half.
    pub(crate) fn verify(&self, role: Role, transcript: &[u8], proof: &[u8]) -> bool {
        proof.len() >= size_of::<Proof>() / 2
            && self.mac(role, transcript).verify_truncated_left(proof).is_ok()
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.verify(Role::Claim, &[], &other.prove(Role::Claim, &[]))
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Secret{HIDDEN}")
    }
}

/// As `"(hidden)"`, which cannot be read back: settings never lose their secret unnoticed.
impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(HIDDEN)
    }
}

/// From its text.
impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        // The format's own message would quote a secret that it took for a number.
        let text = Zeroizing::<String>::deserialize(input)
            .map_err(|_| de::Error::custom("the secret is not a string; put it in quotes"))?;
        if *text == HIDDEN {
            return Err(de::Error::custom("the secret was left out of this; set it again"));
        }
        Self::from_text(&text).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;
    use crate::error::ErrorKind;
    use std::fs::{Permissions, set_permissions};
    use std::os::unix::fs::PermissionsExt;

    const TEXT: &str = "5f0c1d9e7a3b48c6a2e4f6081b3d5f7092a4c6e8f0d2b4968a7c5e3f1d0b2a49";

    fn from_file(bytes: &[u8], mode: u32) -> Result<Secret> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        Secret::from_file(&file)
    }

    #[test]
    fn a_file_gives_the_same_secret_however_it_was_saved() {
        let secret = Secret::new(TEXT).unwrap();
        for (before, after) in
            [("", ""), ("", "\n"), ("", "\r\n"), ("\u{feff}", "\r\n"), ("\n ", " \t\n\n")]
        {
            let saved = from_file(format!("{before}{TEXT}{after}").as_bytes(), 0o600);
            assert_eq!(saved.unwrap(), secret, "{before:?} {after:?}");
        }
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            let wide = Vec::from_iter(format!("\u{feff}{TEXT}\r\n").encode_utf16().flat_map(unit));
            assert_eq!(from_file(&wide, 0o400).unwrap(), secret);
        }
        assert_ne!(Secret::new(TEXT.replace("49", "48")).unwrap(), secret);
    }

    #[test]
    fn a_bad_file_is_refused_with_its_remedy_and_is_not_quoted() {
        let refused = |bytes: &[u8], mode, kind, words: [&str; 2]| {
            let error = from_file(bytes, mode).unwrap_err();
            let text = error.to_string();
            assert!(words.iter().all(|word| text.contains(word)), "{text}");
            assert!(error.kind() == kind && !text.contains(&TEXT[..8]), "{text}");
        };
        for (bytes, cause) in [
            (b"\n".to_vec(), "empty"),
            (format!("{}\r\n", &TEXT[..31]).into(), "too short"),
            (TEXT.repeat(17).into(), "too long"),
            (format!("{TEXT}\n{TEXT}\n").into(), "more than one line"),
            ([TEXT.as_bytes(), b"\x80\0"].concat(), "not printable"),
        ] {
            refused(&bytes, 0o600, ErrorKind::InvalidInput, [cause, "openssl rand -hex 32"]);
        }
        for mode in [0o644, 0o640, 0o604, 0o602] {
            refused(TEXT.as_bytes(), mode, ErrorKind::PermissionDenied, ["others", "chmod 600"]);
        }
        for endless_or_absent in ["/dev/zero", "/", "/no/such/file"] {
            let error = Secret::from_file(endless_or_absent).unwrap_err().to_string();
            assert!(error.contains("check the path"), "{error}");
        }
        assert!(Secret::new(&TEXT[..32]).is_ok() && Secret::new(TEXT.repeat(16)).is_ok());
    }

    #[test]
    fn settings_that_are_shown_hide_the_secret_and_cannot_be_read_back_without_it() {
        let config = Config { secret: Some(Secret::new(TEXT).unwrap()), ..Config::default() };
        let json = serde_json::to_string(&config).unwrap();
        assert!(!format!("{json}{config:?}{config:#?}").contains(&TEXT[..8]));
        assert!(serde_json::from_str::<Config>(&json).is_err());
        assert_eq!(serde_json::from_str::<Config>(&json.replace(HIDDEN, TEXT)).unwrap(), config);
        let number = serde_json::from_str::<Config>(r#"{"secret":1234567}"#).unwrap_err();
        assert!(!number.to_string().contains("1234567"));
    }
}
