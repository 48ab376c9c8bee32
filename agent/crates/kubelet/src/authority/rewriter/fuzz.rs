use loona_hpack::Encoder;
use npu_agent_fuzz::{Edit, choose, edits, join, mutate, run, target};
use proptest::prelude::*;

use super::*;

const DATA: u8 = 0x0;
const SETTINGS: u8 = 0x4;

type Headers = Vec<(Vec<u8>, Vec<u8>)>;

/// One item that a server decodes from a connection.
#[derive(Debug, PartialEq)]
enum Received {
    Headers { stream: Vec<u8>, ends_stream: bool, headers: Headers },
    Frame(Vec<u8>),
}

fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
}

/// Header blocks with every kind of field. Later ones refer to the table that earlier ones fill.
fn blocks() -> [Vec<u8>; 3] {
    let mut encoder = Encoder::new();
    let headers = [
        (":method", "POST"),
        (":path", "/v1beta1.DevicePlugin/Allocate"),
        (":authority", "/var/lib/kubelet/device-plugins/npu-910.sock"),
        ("grpc-timeout", "10S"),
    ];
    let mut request =
        || encoder.encode(headers.map(|(name, value)| (name.as_bytes(), value.as_bytes())));
    let (first, second) = (request(), request());
    let table_of_4096 = [0x3f, 0xe1, 0x1f];
    let authority_in_huffman_code = [0x41, 0x82, 0x00, 0x45];
    let never_indexed = [0x10, 1, b'k', 1, b'v'];
    let newest_entry = [0x80 | 62];
    let third = [&table_of_4096[..], &authority_in_huffman_code, &never_indexed, &newest_entry];
    [first, second, third.concat()]
}

/// Edits to a block leave its frames whole, so that they reach the HPACK decoder.
fn connection() -> impl Strategy<Value = Vec<u8>> {
    let rare = || prop_oneof![2 => Just(Vec::<Edit>::new()), 1 => edits(1..3)];
    let request = (rare(), any::<[bool; 3]>(), 0..9u8, 0..80usize);
    (prop::array::uniform3(request), rare()).prop_map(|(requests, of_frames)| {
        let mut frames = frame(SETTINGS, 0, 0, &[]);
        for (stream, (block, request)) in (1..).step_by(2).zip(blocks().into_iter().zip(requests)) {
            let (edits, [padded, priority, ends], padding, cut) = request;
            let block = mutate(block, &edits);
            let (first, rest) = block.split_at(cut.min(block.len()));
            let (mut flags, mut payload) = (if ends { END_STREAM } else { 0 }, first.to_vec());
            if priority {
                (flags, payload) = (flags | PRIORITY, [&[0; 5], first].concat());
            }
            if padded {
                flags |= PADDED;
                payload = [vec![padding], payload, vec![0; padding.into()]].concat();
            }
            if rest.is_empty() {
                frames.extend(frame(HEADERS, flags | END_HEADERS, stream, &payload));
            } else {
                frames.extend(frame(HEADERS, flags, stream, &payload));
                frames.extend(frame(CONTINUATION, END_HEADERS, stream, rest));
            }
            frames.extend(frame(DATA, END_STREAM, stream, b"\0\0\0\0\x03npu"));
        }
        [vec![b'P'; PREFACE], mutate(frames, &of_frames)].concat()
    })
}

/// Reads a connection all at once, and panics on a header block that is malformed.
fn receive(connection: &[u8], table_size: usize) -> Vec<Received> {
    let (mut decoder, mut received) = (Decoder::new(), Vec::new());
    decoder.set_max_table_size(table_size);
    let (mut rest, mut block, mut ends_stream) = (&connection[PREFACE..], Vec::new(), false);
    while let [high, middle, low, kind, flags, ..] = *rest {
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        let Some((frame, after)) = rest.split_at_checked(FRAME_HEAD + length) else { break };
        assert!(length <= MAX_FRAME);
        rest = after;
        let has = |flag| flags & flag != 0;
        match kind {
            HEADERS => {
                let start = FRAME_HEAD + usize::from(has(PADDED)) + 5 * usize::from(has(PRIORITY));
                let padding = if has(PADDED) { frame[FRAME_HEAD].into() } else { 0 };
                (block, ends_stream) =
                    (frame[start..frame.len() - padding].into(), has(END_STREAM));
            }
            CONTINUATION => block.extend(&frame[FRAME_HEAD..]),
            _ => received.push(Received::Frame(frame.into())),
        }
        if matches!(kind, HEADERS | CONTINUATION) && has(END_HEADERS) {
            let (stream, headers) = (frame[5..FRAME_HEAD].into(), decoder.decode(&block).unwrap());
            received.push(Received::Headers { stream, ends_stream, headers });
        }
    }
    received
}

fn rewrite_in_pieces(input: &[u8], size: usize) -> (Result<(), Error>, Vec<u8>) {
    let (mut rewriter, mut out) = (Rewriter::new(), Vec::new());
    let result = input.chunks(size).try_for_each(|piece| {
        rewriter.feed(piece, &mut out)?;
        assert!(rewriter.unparsed.len() < FRAME_HEAD + MAX_FRAME);
        assert!(rewriter.block.as_ref().is_none_or(|block| block.encoded.len() <= MAX_BLOCK));
        Ok(())
    });
    (result, out)
}

/// Rewrites a connection that arrives in pieces of this size, and returns whether it was accepted.
fn check(input: &[u8], piece: usize) -> bool {
    let whole = rewrite_in_pieces(input, input.len());
    assert_eq!(rewrite_in_pieces(input, piece), whole);
    let (result, out) = whole;
    // The server's table has no room, so this panics if a header refers to an entry of it.
    let received = receive(&out, 0);
    if result.is_ok() {
        let mut sent = receive(input, MAX_TABLE);
        for item in &mut sent {
            let Received::Headers { headers, .. } = item else { continue };
            let authorities = headers.iter_mut().filter(|(name, _)| name == b":authority");
            for (_, value) in authorities {
                *value = b"localhost".into();
            }
        }
        assert_eq!(received, sent);
    }
    result.is_ok()
}

#[test]
fn a_server_hears_what_was_sent_but_for_the_authority_however_it_arrives() {
    run(600, (connection(), 1..40usize), |(input, piece)| check(&input, piece));
}

/// The input is any frames, and then a header block. The block is framed here, so that it reaches
/// the HPACK decoder whatever its length.
#[test]
fn fuzz_target() {
    let [first, second, third] = blocks();
    let (start, end) = first.split_at(9);
    let padded = [&[2][..], &[0; 5], start, &[0; 2]].concat();
    let frames = [
        frame(SETTINGS, 0, 0, &[]),
        frame(HEADERS, PADDED | PRIORITY, 1, &padded),
        frame(CONTINUATION, END_HEADERS, 1, end),
        frame(DATA, END_STREAM, 1, b"\0\0\0\0\x03npu"),
    ]
    .concat();
    let seeds = [(Vec::new(), first), (frames.clone(), second), (frames, third)];
    let seeds = seeds.map(|(frames, block)| join(&[frames, block, vec![1]]));
    target(200, seeds.into(), |[frames, block, choices]| {
        let request = frame(HEADERS, END_HEADERS, 3, block);
        check(&[&[b'P'; PREFACE], frames, &request].concat(), choose(choices, 0, &[1, 7, 25, 4096]))
    });
}
