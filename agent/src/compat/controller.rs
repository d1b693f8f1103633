pub use berth_controller::{Api, Election, run};

pub mod admin {
    use anyhow::Result;
    use berth_api::crd::Holder;
    use berth_controller::Api;
    use berth_ctl::allocations as today;
    pub use berth_ctl::allocations::{Entry, Use};

    #[deprecated = "kept only for older programs"]
    pub async fn inventory(api: &Api) -> Result<Vec<Entry>> {
        today::inventory(&api.0).await
    }

    #[deprecated = "kept only for older programs"]
    pub async fn release_hold(api: &Api, namespace: &str, name: &str, holder: &Holder) -> Result<bool> {
        today::release_hold(&api.0, namespace, name, holder).await
    }

    #[deprecated = "kept only for older programs"]
    pub async fn release_retained(api: &Api, entry: &Entry) -> Result<()> {
        today::release_retained(&api.0, entry).await
    }
}
