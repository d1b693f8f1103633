//! Getting berth in and out: the chart, the admission policies, `berth cleanup` and `berth uninstall`.

mod address_request;
mod confinement;
