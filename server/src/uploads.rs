//! The records of the stored files, packed, since every upload that is still kept has one in memory.

use drover_model::files::File;
use drover_model::{Error, Result, Timestamp};
use drover_store::files::FileRecord;
use rpds::HashTrieMapSync;
use uuid::Uuid;

type Digest = [u8; 32];

struct Packed {
    id: Uuid,
    size: u64,
    uploaded_at: Timestamp,
    uploaders: Box<[Uuid]>,
}

impl Packed {
    fn of(FileRecord { file, id, uploaders }: &FileRecord) -> Option<(Digest, Self)> {
        let uploaders = uploaders.iter().map(|id| id.parse().ok()).collect::<Option<_>>()?;
        let packed = Self { id: id.parse().ok()?, size: file.size, uploaded_at: file.uploaded_at, uploaders };
        Some((key(&file.digest)?, packed))
    }

    fn record(&self, digest: String) -> FileRecord {
        FileRecord {
            file: File { digest, size: self.size, uploaded_at: self.uploaded_at },
            id: self.id.to_string(),
            uploaders: self.uploaders.iter().map(Uuid::to_string).collect(),
        }
    }
}

/// Digests are compared as text elsewhere, so one in capitals must name no file.
fn key(digest: &str) -> Option<Digest> {
    hex::FromHex::from_hex(digest).ok().filter(|_| !digest.contains(char::is_uppercase))
}

#[derive(Clone, Default)]
pub struct Uploads(HashTrieMapSync<Digest, Packed>);

impl Uploads {
    pub fn take(&mut self, (digests, records): (Vec<String>, Vec<FileRecord>)) -> Result<()> {
        digests.iter().filter_map(|digest| key(digest)).for_each(|key| _ = self.0.remove_mut(&key));
        for record in &records {
            let malformed = || Error::internal(format!("the record of the file {} is malformed", record.id));
            let (key, packed) = Packed::of(record).ok_or_else(malformed)?;
            self.0.insert_mut(key, packed);
        }
        Ok(())
    }

    pub fn get(&self, digest: &str) -> Option<FileRecord> {
        Some(self.0.get(&key(digest)?)?.record(digest.into()))
    }

    pub fn all(&self) -> impl Iterator<Item = FileRecord> {
        self.0.iter().map(|(key, packed)| packed.record(hex::encode(key)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::new_id;

    #[test]
    fn a_record_comes_back_as_it_was_and_only_by_its_own_digest() {
        let file = File { digest: crate::keys::sha256("text"), size: 4, uploaded_at: Timestamp(7) };
        let record = FileRecord { file: file.clone(), id: new_id(), uploaders: [new_id(), new_id()].into() };
        let mut uploads = Uploads::default();
        uploads.take((Vec::new(), vec![record.clone()])).unwrap();
        assert_eq!(json!([uploads.get(&file.digest), uploads.all().next()]), json!([record, record]));
        assert!([&file.digest.to_uppercase(), "", "é"].iter().all(|other| uploads.get(other).is_none()));
        uploads.take((vec![file.digest], Vec::new())).unwrap();
        assert_eq!(uploads.all().count(), 0);
    }
}
