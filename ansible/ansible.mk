# The collection's checks. Ansible has an environment of its own, so that `make test` need not wait for it.

ANSIBLE := build/ansible
ANSIBLE_ENV := PATH=$(abspath $(ANSIBLE))/venv/bin:$$PATH ANSIBLE_HOME=$(abspath $(ANSIBLE)) \
	ANSIBLE_COLLECTIONS_PATH=$(abspath $(ANSIBLE))/collections LC_ALL=C.UTF-8

.PHONY: collection lint-ansible

$(ANSIBLE)/.ready: tests/fleet/requirements.txt
	@scripts/install-packages ansible
	python3 -m venv $(ANSIBLE)/venv
	$(ANSIBLE)/venv/bin/pip install --quiet --requirement $<
	@touch $@

collection: $(ANSIBLE)/.ready
	@out=$$($(ANSIBLE_ENV) ansible-galaxy collection install --force ./ansible 2>&1 </dev/null) || \
		{ echo "$$out"; exit 1; }

lint: lint-ansible
lint-ansible: collection $(VENV)/.ready
	cd ansible && $(ANSIBLE_ENV) ansible-lint --offline --project-dir . </dev/null
	MYPYPATH=$(ANSIBLE)/collections $(VENV)/bin/mypy --cache-dir $(ANSIBLE)/mypy \
		--config-file ansible/mypy.ini --python-executable $(ANSIBLE)/venv/bin/python \
		--package ansible_collections.ringway.fleet.plugins
	$(VENV)/bin/mypy packaging/man/from_click.py
