# Sourced by the scripts beside it: start_postgres runs a Postgres of their own until they exit.

postgres_programs() {
    local initdb
    initdb=$(compgen -G '/usr/lib/postgresql/*/bin/initdb' | sort -V | tail -n 1) || initdb=$(command -v initdb) || return 1
    dirname "$initdb"
}

start_postgres() {
    local as_owner='' port
    data=$(mktemp -d)
    if ((EUID == 0)); then
        # Postgres refuses to run as root.
        chown nobody "$data"
        as_owner="setpriv --reuid=nobody --regid=$(id -g nobody) --clear-groups"
    fi
    pg_ctl="env -C $data $as_owner $(postgres_programs)/pg_ctl --silent -D $data/db -l $data/log"
    trap '$pg_ctl stop -m immediate || true; rm -rf "$data"' EXIT
    port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
    $pg_ctl init -o '--auth=trust --username=test --encoding=UTF8 --no-locale --no-sync'
    $pg_ctl start -o "-h 127.0.0.1 -p $port -k $data"
    export NACHTWERK_TEST_POSTGRES="postgres://test@127.0.0.1:$port" NACHTWERK_TEST_RESTART="$pg_ctl restart -m immediate"
}
