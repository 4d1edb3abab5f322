# A regression job for a repository of Open vSwitch. Include it from .gitlab-ci.yml, and set the
# variable VIRTFIX_URL to the git URL of your copy of virtfix.
.virtfix:
  image: debian:12
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0"
    VIRTFIX_CACHE: $CI_PROJECT_DIR/.virtfix-cache
  before_script:
    - apt-get update && apt-get install -y --no-install-recommends ca-certificates git
    - git clone --depth 1 "$VIRTFIX_URL" /opt/virtfix
    - /opt/virtfix/ci/setup
    - export PATH="/opt/virtfix/.venv/bin:$PATH"

virtfix-bench:
  extends: .virtfix
  parallel: 2
  timeout: 3h
  cache:
    key: virtfix-$CI_NODE_INDEX
    paths: [.virtfix-cache]
    when: always
  script:
    # The verdict is left to the merged job, unless the rig broke or was misused.
    - >-
      virtfix bench ovs-upcall ovs-upcall-flood
      --tree ovs=. --old "rev=$CI_MERGE_REQUEST_DIFF_BASE_SHA" --new rev=HEAD
      --shard "$CI_NODE_INDEX/$CI_NODE_TOTAL" --out "shard-$CI_NODE_INDEX"
      || test $(($? % 2)) = 1
  artifacts:
    when: always
    paths: [shard-*]

virtfix-verdict:
  extends: .virtfix
  needs: [virtfix-bench]
  script:
    - virtfix merge shard-* --out results
  artifacts:
    when: always
    expose_as: virtfix report
    paths: [results/]
    reports:
      junit: results/junit.xml
