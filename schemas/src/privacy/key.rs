//! The secret under which a trace's fingerprints are stored.

use std::hash::Hasher;
use std::num::ParseIntError;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher24;

/// Under one key, equal fingerprints stay equal. Without it, no guess can be tested against them.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Key(u128);

impl Key {
    /// A new key from the operating system's generator.
    pub fn random() -> io::Result<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self(u128::from_le_bytes(bytes)))
    }

    /// SipHash-2-4 of the words' little-endian bytes.
    pub fn hash(&self, words: &[u64]) -> u64 {
        let mut hasher = SipHasher24::new_with_key(&self.0.to_be_bytes());
        words.iter().for_each(|word| hasher.write(&word.to_le_bytes()));
        hasher.finish()
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        format!("{:032x}", key.0)
    }
}

impl TryFrom<String> for Key {
    type Error = ParseIntError;

    fn try_from(digits: String) -> Result<Self, ParseIntError> {
        u128::from_str_radix(&digits, 16).map(Self)
    }
}

/// It stays out of logs and panics.
impl fmt::Debug for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Key(..)")
    }
}
