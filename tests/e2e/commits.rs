//! The daemon's commits are what `git add -A` would have made, and the next step finds them as a clean checkout.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::world::{World, has};

/// Runs `scripts` as a line of builders that must each start on a clean checkout, and delivers the last.
fn build(world: &World, scripts: &[String]) -> crate::world::Ran {
    let clean = r#"test -z "$(git status --porcelain)" || { git status; exit 1; }; git fsck --no-dangling || exit 1"#;
    let mut nodes = String::new();
    for (n, script) in scripts.iter().enumerate() {
        let takes = if n == 0 { String::new() } else { format!("'n{}.build_result'", n - 1) };
        nodes += &format!(
            "n{n} = {{ kind = 'command', takes = [{takes}], gives = ['build_result'], run = '''{clean}\n{script}\necho {n} > step''' }}\n"
        );
    }
    nodes += &crate::script::DELIVERY.replace("build.", &format!("n{}.", scripts.len() - 1));
    world.run(&nodes, &["--check", clean])
}

fn path() -> impl Strategy<Value = String> {
    "(a|b|out)(/(a|b|out)){0,2}(|/x[.]log|/keep[.]log|/f[.]txt|/run[.]bat|/ü n)".prop_map(|path| format!("\"{path}\""))
}

fn change() -> impl Strategy<Value = String> {
    (0..11, path(), path()).prop_map(|(kind, p, q)| {
        let parent = format!("mkdir -p \"$(dirname {p})\"");
        match kind {
            0 | 1 => format!("{parent}; echo text >> {p}"),
            2 => format!("rm -rf {p}"),
            3 => format!("rm -rf {p}; mkdir -p {p}; echo new > {p}/a"),
            4 => format!("rm -rf {p}; {parent}; echo file > {p}"),
            5 => format!("rm -rf {p}; {parent}; ln -s nowhere {p}"),
            6 => format!("chmod +x {p}"),
            7 => format!("mv -T {p} {q}"),
            8 => format!("{parent}; printf 'one\\r\\ntwo\\r\\n' > {p}"),
            9 => format!("mkdir -p {p}; printf '/a\\n!x.log\\n' > {p}/.gitignore"),
            _ => format!("touch {p}"),
        }
    })
}

proptest! {
    #![proptest_config(Config { cases: 40, rng_seed: RngSeed::Fixed(1), max_shrink_iters: 200, failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_changes_give_the_tree_that_git_gives(steps in prop::collection::vec(prop::collection::vec(change(), 1..8), 1..4)) {
        let world = World::new();
        world.git(r"
            mkdir -p a/a a/b/out b; for f in a/a/a a/a/f.txt a/b/a a/b/out/a a/x.log b/b; do echo $f > $f; done
            printf 'old\r\n' > b/f.txt; git add -A
            printf 'out/\n*.log\n!keep.log\n*.{txt,bat}\n' > .gitignore; printf '*.txt text=auto\n*.bat text eol=crlf\n' > .gitattributes
            git add -A; git commit -qm second; git clone -q . ../plain");
        let scripts: Vec<_> = steps.iter().map(|changes| changes.join("\n")).collect();
        build(&world, &scripts).exits(0);
        for (n, script) in scripts.iter().enumerate() {
            world.git(&format!("cd ../plain; set +e; {script}\nset -e; echo {n} > step; git add -A; git commit -qm step; rm -rf ./*; git checkout -q ."));
        }
        prop_assert_eq!(world.git("git ls-tree -r nachtwerk/f"), world.git("git -C ../plain ls-tree -r HEAD"));
    }
}

#[test]
fn a_long_line_of_commits_stays_whole_in_both_hash_formats() {
    for format in ["sha1", "sha256"] {
        let world = World::new();
        world
            .git(&format!("rm -rf .git; git init -qb main --object-format={format}; git add -A; git commit -qm first"));
        let scripts: Vec<_> = (0..35).map(|n| format!("echo {n} > f{n}; rm -f f{} greet", n - 2)).collect();
        build(&world, &scripts).exits(0);
        assert_eq!(
            world.git("git rev-list --count nachtwerk/f; git ls-tree --name-only nachtwerk/f"),
            "36\nf33\nf34\nstep"
        );
    }
}

#[test]
fn nothing_that_a_builder_does_to_git_takes_effect() {
    let world = World::new();
    let script = "mkdir -p .git/hooks; echo 'exit 1' > .git/hooks/pre-push; chmod +x .git/hooks/pre-push
        git config core.fsmonitor false; echo x > sneaked; git add sneaked; git commit -qm mine; rm sneaked
        git init -q nested; echo y > nested/file; git -C nested add file; mkfifo pipe";
    build(&world, &[script.into()]).exits(0);
    assert_eq!(
        world.git("git ls-tree -r --name-only nachtwerk/f; git log --format=%s nachtwerk/f"),
        "greet\nnested/file\nstep\nGreet by name\nfirst"
    );
}

#[test]
fn what_cannot_be_committed_faithfully_is_refused() {
    for (script, cause) in [
        ("echo '*.bin filter=lfs' > .gitattributes; echo x > a.bin", "git filter `lfs`"),
        ("echo 'a working-tree-encoding=UTF-16' > .gitattributes; echo x > a", "UTF-16"),
        ("truncate -s 101M big", "larger than 100 MiB"),
    ] {
        has(&build(&World::new(), &[script.into()]).exits(3).json()["question"]["detail"], cause);
    }
}

#[test]
fn changes_survive_only_in_a_build_result_and_artifacts_travel_as_files() {
    let world = World::new();
    let nodes = r#"
        a = { kind = 'command', run = 'touch stray; echo from-a > $NACHTWERK_OUT/note.md', gives = ['note'] }
        b = { kind = 'command', takes = ['a.note'], gives = ['review'], run = '''
            test ! -e stray && test "$(ls $NACHTWERK_IN)" = a.note.md || exit 1
            echo "{\"verdict\": \"changes_requested\", \"findings\": [\"$(cat $NACHTWERK_IN/a.note.md)\"]}" > $NACHTWERK_OUT/review.json''' }
        c = { kind = 'command', when = 'b.changes_requested', run = 'true' }"#;
    assert_eq!(world.run(nodes, &[]).exits(0).json()["status"], "done");
    assert_eq!(world.steps("f"), ["a passed", "b changes_requested", "c passed"]);
    assert_eq!(world.ok("show f --artifact b.review --json").json()["findings"][0], "from-a");
}
