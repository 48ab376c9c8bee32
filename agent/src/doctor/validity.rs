//! The two dates of an X.509 certificate (RFC 5280, 4.1). Nothing is verified.

use k8s_openapi::jiff::Timestamp;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::Decode;
use x509_cert::time::Time;

#[derive(Clone, Copy)]
pub struct Validity {
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Validity {
    pub fn of(der: &[u8]) -> Option<Self> {
        // The raw profile also accepts certificates that bend the RFC, as with a long serial
        // number.
        let certificate = CertificateInner::<Raw>::from_der(der).ok()?;
        let validity = certificate.tbs_certificate().validity();
        Some(Self { start: timestamp(validity.not_before), end: timestamp(validity.not_after) })
    }
}

fn timestamp(time: Time) -> Timestamp {
    let seconds = time.to_unix_duration().as_secs().cast_signed();
    // The last second of 9999, which means "never", is past the last `Timestamp`.
    Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair, date_time_ymd};

    use super::*;

    #[test]
    fn dates_are_read_in_both_forms_and_damage_is_no_panic() {
        for year in [1999, 2049, 2050, 4096] {
            let mut params = CertificateParams::default();
            params.not_after = date_time_ymd(year, 2, 3);
            let certificate = params.self_signed(&KeyPair::generate().expect("a key"));
            let der = certificate.expect("a certificate").der().to_vec();
            let end = Validity::of(&der).map(|validity| validity.end.to_string());
            assert_eq!(end, Some(format!("{year}-02-03T00:00:00Z")));
            for index in 0..der.len() {
                assert!(Validity::of(&der[..index]).is_none());
                let mut damaged = der.clone();
                damaged[index] ^= 0x83;
                Validity::of(&damaged);
            }
        }
    }
}
