//! The two dates of an X.509 certificate (RFC 5280, 4.1). Nothing is verified.

use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::civil::DateTime;
use k8s_openapi::jiff::tz::Offset;

const VERSION: u8 = 0xA0;
const UTC_TIME: u8 = 0x17;
const GENERALIZED_TIME: u8 = 0x18;

#[derive(Clone, Copy)]
pub struct Validity {
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Validity {
    pub fn of(der: &[u8]) -> Option<Self> {
        let (_, certificate) = elements(der).next()?;
        let (_, signed) = elements(certificate).next()?;
        // After the serial number, the algorithm and the issuer.
        let (_, validity) = elements(signed).filter(|(tag, _)| *tag != VERSION).nth(3)?;
        let mut times = elements(validity).map(time);
        Some(Self { start: times.next()??, end: times.next()?? })
    }
}

/// The tag and contents of each DER element at one level.
fn elements(mut rest: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[tag, first], after) = rest.split_first_chunk()?;
        let (length, after) = match first {
            ..=0x7F => (first.into(), after),
            0x81..=0x83 => {
                let (digits, after) = after.split_at_checked((first - 0x80).into())?;
                (digits.iter().fold(0, |sum, &digit| sum << 8 | usize::from(digit)), after)
            }
            _ => return None,
        };
        let (contents, after) = after.split_at_checked(length)?;
        rest = after;
        Some((tag, contents))
    })
}

fn time((tag, text): (u8, &[u8])) -> Option<Timestamp> {
    let text = str::from_utf8(text).ok()?;
    let century = match tag {
        UTC_TIME if text < "50" => "20",
        UTC_TIME => "19",
        GENERALIZED_TIME => "",
        _ => return None,
    };
    let civil = DateTime::strptime("%Y%m%d%H%M%SZ", format!("{century}{text}")).ok()?;
    // The last second of 9999, which means "never", is past the last `Timestamp`.
    Some(Offset::UTC.to_timestamp(civil).unwrap_or(Timestamp::MAX))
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
            let end = Validity::of(&der).map(|it| it.end.to_string());
            assert_eq!(end, Some(format!("{year}-02-03T00:00:00Z")));
            for at in 0..der.len() {
                assert!(Validity::of(&der[..at]).is_none());
                let mut damaged = der.clone();
                damaged[at] ^= 0x83;
                Validity::of(&damaged);
            }
        }
    }
}
