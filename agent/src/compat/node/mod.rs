mod board;
mod handle;
mod relay;

pub use berth_node::{rules::Config as Masquerade, settings::FastPathMode, thread::spawn};
pub use board::{Board, Part};
pub use handle::{Node, Pods};

pub mod explain {
    pub use berth_node::diagnose::explain::from_kernel;
    use berth_proto::{
        explain::{Explanation, Question},
        wire::Failure,
    };

    use super::board::Board;

    #[deprecated = "kept only for older programs"]
    pub async fn answer(board: Board, question: Question) -> Result<Explanation, Failure> {
        berth_node::diagnose::explain::answer(board.today, question).await
    }
}

pub mod server {
    pub use berth_node::server::bind;
    use tokio::net::UnixStream;

    use super::handle::Node;

    #[deprecated = "kept only for older programs"]
    pub async fn serve(node: Node, stream: UnixStream, heard: impl FnOnce()) {
        berth_node::server::serve(node.today, stream, heard).await;
    }
}
