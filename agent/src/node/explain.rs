//! Answers `berth explain`.

use super::Board;
use crate::model::{
    explain::{Explanation, Question},
    wire::{Code, Failure},
};

pub async fn answer(_board: Board, _question: Question) -> Result<Explanation, Failure> {
    Err(Code::UNAVAILABLE.because("explain is not built yet"))
}
