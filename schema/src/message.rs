//! The bytes of one framed message.

use thrift::protocol::{TFieldIdentifier, TMessageIdentifier, TMessageType, TOutputProtocol, TType};
use thrift::{ApplicationError, ApplicationErrorKind, ProtocolErrorKind};

use crate::{Wire, decode, encode};

pub const ARGUMENT_FIELD: i16 = 1;
pub const REPLY_FIELD: i16 = 0;

fn frame(
    header: &TMessageIdentifier,
    body: impl FnOnce(&mut dyn TOutputProtocol) -> thrift::Result<()>,
) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256);
    bytes.extend([0; 4]);
    encode(&mut bytes, |output| {
        output.write_message_begin(header)?;
        body(output)
    });
    let length = bytes.len() as u32 - 4;
    bytes[..4].copy_from_slice(&length.to_be_bytes());
    bytes
}

pub fn with_value<T: Wire>(name: &str, kind: TMessageType, sequence: i32, value: &T) -> Vec<u8> {
    let id = if kind == TMessageType::Reply { REPLY_FIELD } else { ARGUMENT_FIELD };
    frame(&TMessageIdentifier::new(name, kind, sequence), |output| {
        output.write_field_begin(&TFieldIdentifier { name: None, field_type: T::TYPE, id: Some(id) })?;
        value.write(output)?;
        output.write_field_stop()
    })
}

pub fn empty(name: &str, kind: TMessageType, sequence: i32) -> Vec<u8> {
    frame(&TMessageIdentifier::new(name, kind, sequence), |output| output.write_field_stop())
}

pub fn exception(name: &str, sequence: i32, kind: ApplicationErrorKind, message: &str) -> Vec<u8> {
    frame(&TMessageIdentifier::new(name, TMessageType::Exception, sequence), |output| {
        thrift::Error::write_application_error_to_out_protocol(&ApplicationError::new(kind, message), output)
    })
}

pub fn header(frame: &[u8]) -> thrift::Result<TMessageIdentifier> {
    decode(frame, |input| input.read_message_begin())
}

/// A message that was read, framed again under another sequence id. `name` is from its header.
pub fn resequenced(message: &[u8], name: &str, sequence: i32) -> Vec<u8> {
    // The id follows the name at once in the strict header, and after a byte in the old one.
    let at = name.len() + if message[0] & 0x80 == 0 { 5 } else { 8 };
    [&(message.len() as u32).to_be_bytes(), &message[..at], &sequence.to_be_bytes(), &message[at + 4..]]
        .concat()
}

/// The field `id` of a call or reply. An exception comes back as its error.
pub fn field<T: Wire>(frame: &[u8], id: i16) -> thrift::Result<Option<T>> {
    decode(frame, |input| {
        if input.read_message_begin()?.message_type == TMessageType::Exception {
            return Err(thrift::Error::read_application_error_from_in_protocol(input)?.into());
        }
        loop {
            let field = input.read_field_begin()?;
            match field.field_type {
                TType::Stop => return Ok(None),
                other if field.id != Some(id) => input.skip(other)?,
                found if found == T::TYPE => return T::read(input).map(Some),
                _ => return Err(invalid(format!("field {id} is of another type"))),
            }
        }
    })
}

pub fn value<T: Wire>(frame: &[u8], id: i16) -> thrift::Result<T> {
    field(frame, id)?.ok_or_else(|| invalid(format!("field {id} is missing")))
}

fn invalid(why: String) -> thrift::Error {
    thrift::new_protocol_error(ProtocolErrorKind::InvalidData, why)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Instruct;

    #[test]
    fn a_list_that_claims_more_than_its_frame_is_refused() {
        let mut frame = with_value("m", TMessageType::Call, 1, &Vec::<Instruct>::new()).split_off(4);
        let count = frame.len() - 5;
        frame[count..count + 4].copy_from_slice(&i32::MAX.to_be_bytes());
        assert!(value::<Vec<Instruct>>(&frame, ARGUMENT_FIELD).is_err());
    }

    #[test]
    fn a_message_takes_another_sequence_id_under_either_header() {
        let strict = with_value("name", TMessageType::Call, 1, &"text".to_owned()).split_off(4);
        let old = [&strict[4..12], &[1], &strict[12..]].concat();
        for message in [strict, old] {
            let again = resequenced(&message, "name", 77).split_off(4);
            assert_eq!(header(&again).unwrap(), TMessageIdentifier::new("name", TMessageType::Call, 77));
            assert_eq!(value::<String>(&again, ARGUMENT_FIELD).unwrap(), "text");
        }
    }

    #[test]
    fn every_cut_or_flipped_frame_decodes_or_fails_without_panic() {
        let param = Some([("command".to_owned(), "true".to_owned())].into());
        let sent =
            vec![Instruct { id: Some("a".into()), instruct: Some("b".into()), param, ..Default::default() }];
        let frame = with_value("m", TMessageType::Call, 1, &sent).split_off(4);
        assert_eq!(value::<Vec<Instruct>>(&frame, ARGUMENT_FIELD).unwrap(), sent);
        for at in 0..frame.len() - 1 {
            assert!(value::<Vec<Instruct>>(&frame[..at], ARGUMENT_FIELD).is_err());
            for flip in [0x01, 0x7f, 0xff] {
                let mut damaged = frame.clone();
                damaged[at] ^= flip;
                let _ = value::<Vec<Instruct>>(&damaged, ARGUMENT_FIELD);
            }
        }
    }
}
