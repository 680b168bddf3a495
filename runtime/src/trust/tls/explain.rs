//! rustls's errors, each as a cause and a remedy.

use crate::error::{Error, ErrorKind};
use rustls::pki_types::UnixTime;
use rustls::{AlertDescription as Alert, CertificateError as Certificate};
use std::time::Duration;
use x509_cert::der::DateTime;

/// Of a certificate's names, those that an error lists.
const NAMES_SHOWN: usize = 4;

pub(super) fn explain(cause: &rustls::Error) -> Error {
    let detail = match cause {
        rustls::Error::InvalidCertificate(fault) => {
            format!("the peer's certificate {}", of_certificate(fault))
        }
        rustls::Error::NoCertificatesPresented => {
            "the peer has no certificate; give it one, and its key".into()
        }
        rustls::Error::AlertReceived(alert) if let Some(detail) = of_alert(*alert) => detail.into(),
        rustls::Error::PeerIncompatible(why) => {
            format!("the peer shares no TLS version or cipher ({why:?}); have it speak TLS 1.3")
        }
        _ => {
            let detail =
                format!("TLS failed ({cause}); check what is at the other end, or between");
            return Error::new(ErrorKind::Protocol, detail);
        }
    };
    Error::new(ErrorKind::PermissionDenied, detail)
}

fn date(time: &UnixTime) -> String {
    let seconds = time.as_secs();
    DateTime::from_unix_duration(Duration::from_secs(seconds))
        .map_or_else(|_| seconds.to_string(), |date| date.to_string())
}

fn of_certificate(fault: &Certificate) -> String {
    match fault {
        Certificate::ExpiredContext { not_after, .. } => {
            format!("expired at {}; renew it, or check the clock", date(not_after))
        }
        Certificate::Expired => "has expired; renew it".into(),
        Certificate::NotValidYetContext { not_before, .. } => {
            format!("is not valid until {}; check both hosts' clocks", date(not_before))
        }
        Certificate::NotValidForNameContext { expected, presented } => {
            let shown = presented.iter().take(NAMES_SHOWN).map(|name| format!("{name:.80}"));
            let names = match Vec::from_iter(shown).join(", ") {
                none if none.is_empty() => "no subjectAltName".into(),
                names => names,
            };
            let remedy = "connect by one of its names, set the server name, or reissue it";
            format!("is not for the name {:?}: it has {names}; {remedy}", expected.to_str())
        }
        // A signature fails to match where another CA has the same name.
        Certificate::UnknownIssuer | Certificate::BadSignature => {
            "is from an unknown CA; name the CA that signed it, and have the peer send any \
             intermediate certificates"
                .into()
        }
        Certificate::InvalidPurpose | Certificate::InvalidPurposeContext { .. } => {
            "is not for this use; reissue it with extendedKeyUsage = serverAuth, clientAuth".into()
        }
        other => format!(
            "is not valid ({other}); issue it from a CA, with a subjectAltName and CA:FALSE"
        ),
    }
}

fn of_alert(alert: Alert) -> Option<&'static str> {
    Some(match alert {
        Alert::CertificateRequired => "the listener wants a certificate; name one, and its key",
        Alert::CertificateExpired => {
            "the peer finds this side's certificate expired or not yet valid; renew it, or check \
             the clocks"
        }
        Alert::UnknownCA | Alert::DecryptError => {
            "to the peer, this side's certificate is from an unknown CA; give it the CA that signed it"
        }
        Alert::BadCertificate | Alert::UnsupportedCertificate | Alert::CertificateUnknown => {
            "the peer refuses this side's certificate, perhaps for its name; see the peer's error"
        }
        _ => return None,
    })
}
