//! A value that the keeper keeps in a file of its own, with a checksum.

use std::io;
use std::path::Path;

use drover_schema::{Wire, decode, encode};
use drover_startup::files;

pub fn load<T: Wire>(name: &str) -> anyhow::Result<Option<T>> {
    let Some(bytes) = files::read_if_present(Path::new(name))? else { return Ok(None) };
    let (crc, body) = bytes.split_first_chunk().unwrap_or((&[1; 4], &[]));
    anyhow::ensure!(*crc == crc32fast::hash(body).to_be_bytes(), "the file `{name}` is damaged");
    Ok(Some(decode(body, T::read)?))
}

pub fn save(name: &str, value: &impl Wire) -> io::Result<()> {
    let mut body = Vec::new();
    encode(&mut body, |output| value.write(output));
    files::write_private(Path::new(name), &[&crc32fast::hash(&body).to_be_bytes()[..], &body].concat())
}
