//! The `vhost-user-tap` program.

fn main() -> std::process::ExitCode {
    vhost_user_tap::run(std::env::args_os())
}
