//! Rewrites a client's side of an HTTP/2 connection (RFC 9113), without I/O.
//!
//! HPACK state spans a connection, so every header block is decoded, and sent on as plain
//! literals that leave the server's table empty.

#[cfg(test)]
mod fuzz;

use loona_hpack::Decoder;
use loona_hpack::encoder::encode_integer_into;

const PREFACE: usize = 24;
const FRAME_HEAD: usize = 9;
/// The protocol's defaults, which our servers do not raise.
const MAX_FRAME: usize = 16_384;
const MAX_TABLE: usize = 4096;
/// The size limit of one header block, both encoded and decoded.
/// Kubelet's are about 200 bytes.
const MAX_BLOCK: usize = 16_384;

const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("an HTTP/2 frame or header block is over 16 KiB")]
    TooLarge,
    #[error("an HTTP/2 header block is malformed")]
    Malformed,
}

/// A header block whose last frame has not come yet.
struct Block {
    stream: [u8; 4],
    end_stream: u8,
    encoded: Vec<u8>,
    /// Bytes received, including frame headers, so that empty frames cannot go on for ever.
    received: usize,
}

pub struct Rewriter {
    preface_left: usize,
    unparsed: Vec<u8>,
    block: Option<Block>,
    decoder: Decoder<'static>,
}

impl Rewriter {
    pub fn new() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(MAX_TABLE);
        Self { preface_left: PREFACE, unparsed: Vec::new(), block: None, decoder }
    }

    /// Takes the next bytes, in pieces of any size, and appends what is ready to `out`.
    pub fn feed(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        let (preface, input) = input.split_at(self.preface_left.min(input.len()));
        self.preface_left -= preface.len();
        out.extend_from_slice(preface);

        let mut unparsed = std::mem::take(&mut self.unparsed);
        unparsed.extend_from_slice(input);
        let mut rest = unparsed.as_slice();
        while let Some((head, body)) = rest.split_first_chunk::<FRAME_HEAD>() {
            let length = u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize;
            if length > MAX_FRAME {
                return Err(Error::TooLarge);
            }
            let Some((payload, after)) = body.split_at_checked(length) else { break };
            self.frame(head, payload, out)?;
            rest = after;
        }
        unparsed.drain(..unparsed.len() - rest.len());
        self.unparsed = unparsed;
        Ok(())
    }

    fn frame(&mut self, head: &[u8; 9], payload: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        let [_, _, _, kind, flags, stream @ ..] = *head;
        let (mut block, fragment) = match (kind, self.block.take()) {
            (HEADERS, None) => (
                Block { stream, end_stream: flags & END_STREAM, encoded: Vec::new(), received: 0 },
                fragment(flags, payload).ok_or(Error::Malformed)?,
            ),
            (CONTINUATION, Some(block)) if block.stream == stream => (block, payload),
            (CONTINUATION, _) | (_, Some(_)) => return Err(Error::Malformed),
            (_, None) => {
                out.extend_from_slice(head);
                out.extend_from_slice(payload);
                return Ok(());
            }
        };
        block.received += FRAME_HEAD + fragment.len();
        if block.received > MAX_BLOCK {
            return Err(Error::TooLarge);
        }
        block.encoded.extend_from_slice(fragment);
        if flags & END_HEADERS == 0 {
            self.block = Some(block);
            return Ok(());
        }
        let literals = self.reencode(&block.encoded)?;
        out.extend_from_slice(&(literals.len() as u32).to_be_bytes()[1..]);
        out.extend_from_slice(&[HEADERS, END_HEADERS | block.end_stream]);
        out.extend_from_slice(&stream);
        out.extend_from_slice(&literals);
        Ok(())
    }

    fn reencode(&mut self, encoded: &[u8]) -> Result<Vec<u8>, Error> {
        let mut literals = Vec::with_capacity(256);
        let decoded = self.decoder.decode_with_cb(encoded, |name, value| {
            if literals.len() > MAX_BLOCK {
                return;
            }
            let value = if *name == *b":authority" { b"localhost" } else { &*value };
            literals.push(0);
            for text in [&*name, value] {
                // Writing to a `Vec` cannot fail.
                let _ = encode_integer_into(text.len(), 7, 0, &mut literals);
                literals.extend_from_slice(text);
            }
        });
        decoded.map_err(|_| Error::Malformed)?;
        if literals.len() > MAX_BLOCK { Err(Error::TooLarge) } else { Ok(literals) }
    }
}

/// Strips the padding and the priority fields from a HEADERS payload. `h2` ignores priorities.
fn fragment(flags: u8, mut payload: &[u8]) -> Option<&[u8]> {
    if flags & PADDED != 0 {
        let (padding, rest) = payload.split_first()?;
        payload = rest.get(..rest.len().checked_sub((*padding).into())?)?;
    }
    let priority_bytes = if flags & PRIORITY == 0 { 0 } else { 5 };
    payload.get(priority_bytes..)
}

#[cfg(test)]
mod tests {
    use loona_hpack::Encoder;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    fn rewrite(frames: &[u8], piece: usize) -> Result<Vec<u8>, Error> {
        let (mut rewriter, mut out) = (Rewriter::new(), Vec::new());
        let input = [&[b'P'; PREFACE], frames].concat();
        input.chunks(piece).try_for_each(|bytes| rewriter.feed(bytes, &mut out))?;
        Ok(out.split_off(PREFACE))
    }

    fn request(authority: &str) -> Vec<(Vec<u8>, Vec<u8>)> {
        let headers =
            [(":path", "/v1beta1.DevicePlugin/Allocate"), (":authority", authority), ("k", "v")];
        headers.map(|(name, value)| (name.into(), value.into())).into()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_the_authority_changes_however_requests_are_framed(
            authority in "[ -~]{0,200}", padding in 0u8..40, split in 0usize..300, piece in 1usize..99,
        ) {
            let (mut encoder, mut frames) = (Encoder::new(), Vec::new());
            let data = frame(0, END_STREAM, b"body");
            // The second request refers to the table that the first one filled.
            for _ in 0..2 {
                let headers = request(&authority);
                let block = encoder.encode(headers.iter().map(|(name, value)| (&name[..], &value[..])));
                let (first, second) = block.split_at(split.min(block.len()));
                let padded = [&[padding][..], &[0; 5], first, &vec![0; padding.into()]].concat();
                frames.extend(frame(HEADERS, PADDED | PRIORITY, &padded));
                frames.extend(frame(CONTINUATION, END_HEADERS, second));
                frames.extend(&data);
            }
            let out = rewrite(&frames, piece).unwrap();
            for request_bytes in out.chunks(out.len() / 2) {
                let block = &request_bytes[FRAME_HEAD..request_bytes.len() - data.len()];
                prop_assert_eq!(Decoder::new().decode(block).unwrap(), request("localhost"));
                prop_assert_eq!(request_bytes, [frame(HEADERS, END_HEADERS, block), data.clone()].concat());
            }
        }
    }

    #[test]
    fn limits_hold_against_large_endless_and_expanding_blocks() {
        assert_eq!(rewrite(&frame(0, 0, &[0; MAX_FRAME + 1])[..9], 64), Err(Error::TooLarge));

        let endless = [frame(HEADERS, 0, b""), frame(CONTINUATION, 0, b"").repeat(2000)].concat();
        assert_eq!(rewrite(&endless, 64), Err(Error::TooLarge));

        let stored_then_repeated =
            [&[0x40, 1, b'k', 100][..], &[b'v'; 100], &[0x80 | 62; 1000]].concat();
        let bomb = frame(HEADERS, END_HEADERS, &stored_then_repeated);
        assert_eq!(rewrite(&bomb, 64), Err(Error::TooLarge));

        let interrupted = [frame(HEADERS, 0, b""), frame(0, 0, b"")].concat();
        assert_eq!(rewrite(&interrupted, 64), Err(Error::Malformed));
    }
}
