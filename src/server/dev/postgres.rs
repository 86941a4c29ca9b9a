//! The private Postgres of `belfry dev`: made on the first start, and never outliving Belfry.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::database::DbUrl;
use super::installed::{self, output_of};

/// Long enough to recover from a crash.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// For the last start's server to go, if Belfry was killed a moment ago.
const LEFTOVER_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(250);

/// Runs its arguments, and asks them to stop once its standard input ends. That is a pipe from
/// Belfry, so it also ends when Belfry is killed.
const TETHER: &str = r#"exec 9<&0; ( (read -r _ <&9; kill -INT $$) & ); exec "$@" </dev/null 9<&-"#;

const SETTINGS: [&str; 4] = [
    "listen_addresses=127.0.0.1",
    // A socket's path may not be longer than about 100 bytes.
    "unix_socket_directories=",
    "wal_level=logical",
    // Bounded, so that slots are durable and a restart loses nothing.
    "max_slot_wal_keep_size=1GB",
];

const ACCESS_RULES: &str = "\
host all all 127.0.0.1/32 scram-sha-256
host replication all 127.0.0.1/32 scram-sha-256
";

pub(super) struct Postgres {
    pub(super) url: DbUrl,
    stop: oneshot::Sender<()>,
    keeper: JoinSet<()>,
}

/// Where the server lives, and as whom.
struct Home {
    bin: PathBuf,
    folder: PathBuf,
    /// The same folder, as the server can reach it.
    reachable: PathBuf,
    /// User and group, if Belfry runs as root, which Postgres refuses to.
    owner: Option<(u32, u32)>,
    _inherited: Option<OwnedFd>,
}

impl Postgres {
    /// `None` if no server is installed.
    pub(super) async fn start(
        directory: &Path,
        bin: Option<&Path>,
        password: &str,
    ) -> anyhow::Result<Option<Self>> {
        let folder = std::path::absolute(directory.join("postgres"))?;
        let version = fs::read_to_string(folder.join("data/PG_VERSION"))
            .ok()
            .and_then(|text| text.trim().parse().ok());
        let bin = match (installed::find(bin, version), version, bin) {
            (Some(bin), ..) => bin,
            (None, Some(version), _) => bail!(
                "{} needs Postgres {version}; install that, name it with --pg-bin, or give --no-postgres",
                folder.display()
            ),
            (None, None, Some(bin)) => bail!(
                "{} (--pg-bin) has no initdb and postgres of version 14 or later",
                bin.display()
            ),
            (None, None, None) => return Ok(None),
        };
        let home =
            Home::open(bin, folder).context("cannot prepare the private Postgres's folder")?;
        if version.is_none() {
            home.initialise(password).await.context("cannot set up the private Postgres")?;
        }
        let (server, port) = home.start_after_leftover().await?;
        let url =
            DbUrl::parse(&format!("postgres://postgres:{password}@127.0.0.1:{port}/postgres"))?;
        let (stop, stopped) = oneshot::channel();
        Ok(Some(Self {
            url,
            stop,
            keeper: JoinSet::from_iter([home.keep_running(server, port, stopped)]),
        }))
    }

    pub(super) async fn stop(self) {
        drop(self.stop);
        self.keeper.join_all().await;
    }
}

impl Home {
    fn open(bin: PathBuf, folder: PathBuf) -> anyhow::Result<Self> {
        fs::create_dir_all(&folder)?;
        if !rustix::process::geteuid().is_root() {
            return Ok(Self {
                bin,
                reachable: folder.clone(),
                folder,
                owner: None,
                _inherited: None,
            });
        }
        let id = |flag, user| {
            output_of(std::process::Command::new("id").args([flag, user]))?.parse().ok()
        };
        let owner =
            ["postgres", "nobody"].into_iter().find_map(|user| id("-u", user).zip(id("-g", user)));
        let (user, group) = owner.context("there is no user postgres or nobody to run it as")?;
        std::os::unix::fs::chown(&folder, Some(user), Some(group))?;
        // That user may not enter the folders above, as under /root. A descriptor that it inherits
        // gets it there without opening any of them up.
        let inherited = rustix::io::fcntl_dupfd_cloexec(File::open(&folder)?, 100)?;
        rustix::io::fcntl_setfd(&inherited, rustix::io::FdFlags::empty())?;
        let reachable = format!("/proc/self/fd/{}", inherited.as_raw_fd()).into();
        Ok(Self { bin, folder, reachable, owner, _inherited: Some(inherited) })
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        // In a group of its own, so that Ctrl-C reaches Belfry first.
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("LC_ALL", "C")
            .current_dir("/")
            .process_group(0);
        if let Some((user, group)) = self.owner {
            command.uid(user).gid(group);
        }
        command
    }

    /// Builds the data under another name, so that a start that is cut short leaves no half of it.
    async fn initialise(&self, password: &str) -> anyhow::Result<()> {
        let (draft, locale) = (
            self.reachable.join("draft"),
            if cfg!(target_os = "macos") { "en_US.UTF-8" } else { "C.UTF-8" },
        );
        if self.folder.join("draft").exists() {
            fs::remove_dir_all(self.folder.join("draft"))?;
        }
        let mut initdb = self.command(self.bin.join("initdb"));
        initdb.args([
            "--username=postgres",
            "--auth=reject",
            "--encoding=UTF8",
            "--no-sync",
            "--locale",
            locale,
        ]);
        self.run(initdb.arg("--pgdata").arg(&draft), "").await?;
        fs::write(self.folder.join("draft/pg_hba.conf"), ACCESS_RULES)?;
        let setup = format!(
            "{}alter role postgres password '{}';\n\n",
            include_str!("setup.sql"),
            password.replace('\'', "''")
        );
        let mut single_user = self.command(self.bin.join("postgres"));
        single_user.args([
            "--single",
            "-j",
            "-c",
            "exit_on_error=true",
            "-c",
            "log_min_error_statement=panic",
            "-D",
        ]);
        self.run(single_user.arg(&draft).arg("postgres"), &setup).await?;
        Ok(fs::rename(self.folder.join("draft"), self.folder.join("data"))?)
    }

    async fn run(&self, command: &mut Command, input: &str) -> anyhow::Result<()> {
        let spawned = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn();
        let mut child = spawned
            .with_context(|| format!("cannot run the programs in {}", self.bin.display()))?;
        if let Some(mut stdin) = child.stdin.take() {
            // If it has failed already, what it said is the better error.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        let output = timeout(START_TIMEOUT, child.wait_with_output()).await??;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ")
        );
        Ok(())
    }

    /// On the last start's port, unless another program has taken it.
    async fn start_after_leftover(&self) -> anyhow::Result<(Child, u16)> {
        let (deadline, port_file) = (Instant::now() + LEFTOVER_TIMEOUT, self.folder.join("port"));
        let last_port =
            fs::read_to_string(&port_file).ok().and_then(|port| port.trim().parse().ok());
        let free = |port| {
            TcpListener::bind((Ipv4Addr::LOCALHOST, port))
                .and_then(|listener| listener.local_addr())
        };
        loop {
            let may_be_leftover =
                self.folder.join("data/postmaster.pid").exists() && Instant::now() < deadline;
            let port = match free(last_port.unwrap_or(0)) {
                Err(_) if may_be_leftover => None,
                address => Some(address.or_else(|_| free(0))?.port()),
            };
            if let Some(port) = port {
                fs::write(&port_file, format!("{port}\n"))?;
                match self.start(port).await {
                    Err(_) if may_be_leftover => {}
                    // Another program has taken it since it was found free.
                    Err(_) if free(port).is_err() && Instant::now() < deadline => {}
                    started => return Ok((started?, port)),
                }
            }
            sleep(RETRY).await;
        }
    }

    async fn start(&self, port: u16) -> anyhow::Result<Child> {
        let log_path = self.folder.join("server.log");
        let log = File::create(&log_path)?;
        let mut command = self.command("/bin/sh");
        command
            .args(["-c", TETHER, "sh"])
            .arg(self.bin.join("postgres"))
            .arg("-D")
            .arg(self.reachable.join("data"));
        command
            .args(["-p", &port.to_string()])
            .args(SETTINGS.iter().flat_map(|&setting| ["-c", setting]));
        let mut server =
            command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log).spawn()?;

        let (pid, deadline) =
            (server.id().unwrap_or_default().to_string(), Instant::now() + START_TIMEOUT);
        while server.try_wait()?.is_none() && Instant::now() < deadline {
            // Its first line is the server's process, and its eighth that server's state.
            let state =
                fs::read_to_string(self.folder.join("data/postmaster.pid")).unwrap_or_default();
            if state.lines().next() == Some(&pid)
                && state.lines().nth(7).map(str::trim) == Some("ready")
            {
                return Ok(server);
            }
            sleep(POLL).await;
        }
        let log = fs::read_to_string(&log_path).unwrap_or_default();
        let cause = log
            .lines()
            .find(|line| line.contains("FATAL"))
            .or(log.lines().last())
            .unwrap_or_default();
        bail!("the private Postgres does not start (see {}): {cause}", log_path.display())
    }

    async fn keep_running(self, mut server: Child, port: u16, mut stopped: oneshot::Receiver<()>) {
        loop {
            // Taken out, because waiting for a child closes its standard input.
            let tether = server.stdin.take();
            let has_died = tokio::select! {
                _ = server.wait() => true,
                _ = &mut stopped => false,
            };
            drop(tether);
            if !has_died {
                let _ = timeout(STOP_TIMEOUT, server.wait()).await;
                return;
            }
            tracing::warn!("the private Postgres has stopped, and is started again");
            let restart = async {
                loop {
                    sleep(RETRY).await;
                    if let Ok(server) = self.start(port).await {
                        return server;
                    }
                }
            };
            server = tokio::select! {
                server = restart => server,
                _ = &mut stopped => return,
            };
        }
    }
}
