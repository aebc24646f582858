//! Output as text. A Windows host says which code page its console writes; all else is UTF-8.

use oem_cp::code_table::DECODING_TABLE_CP_MAP;
use oem_cp::code_table_type::TableType;

/// Takes a stream in pieces, which may part a character.
pub enum Decoder {
    /// The code pages of DOS, which the web's encodings lack.
    Table(&'static TableType),
    Web(encoding_rs::Decoder),
}

impl Decoder {
    pub fn new(code_page: u16) -> Self {
        let web = || {
            Self::Web(
                codepage::to_encoding(code_page)
                    .unwrap_or(encoding_rs::UTF_8)
                    .new_decoder_without_bom_handling(),
            )
        };
        DECODING_TABLE_CP_MAP.get(&code_page).map_or_else(web, Self::Table)
    }

    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> String {
        match self {
            Self::Table(table) => table.decode_string_lossy(bytes),
            Self::Web(decoder) => {
                let mut text = String::with_capacity(
                    decoder.max_utf8_buffer_length(bytes.len()).expect("output is bounded"),
                );
                let _ = decoder.decode_to_string(bytes, &mut text, is_last);
                text
            }
        }
    }
}

pub fn decode(bytes: &[u8], code_page: Option<u16>) -> String {
    code_page
        .map_or_else(|| String::from_utf8_lossy(bytes).into(), |page| Decoder::new(page).push(bytes, true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_code_page_is_read_also_across_pieces() {
        assert_eq!(decode(b"caf\x82 \x9d", Some(437)), "café ¥");
        assert_eq!(decode(b"caf\x82 \x9d", Some(850)), "café Ø");
        assert_eq!(decode(b"\x84\xa0", Some(866)), "Да");
        assert_eq!(decode("你好".as_bytes(), Some(65001)), "你好");
        let mut gbk = Decoder::new(936);
        assert_eq!([gbk.push(b"\xc4\xe3\xba", false), gbk.push(b"\xc3", false)], ["你", "好"]);
    }
}
