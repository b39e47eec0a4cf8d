// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * A cpufreq driver with no hardware behind it, for test guests only. It lets the
 * kernel's own cpufreq core and governors create the sysfs files and judge what
 * is written to them. No CPU runs any faster or slower.
 *
 *   active=0  the core's governors pick from a table of 100 MHz steps
 *   active=1  only "performance" and "powersave", no table, and an energy
 *             preference that "performance" overrides and locks
 *   group=N   N consecutive CPUs share one policy
 *   clamp=KHZ firmware holds every CPU at or below that; it can be changed later
 *   like=acpi three steps up to 2300 MHz, boost counted in the maximum, and a
 *             clock for each four CPUs
 *   like=amd  active, refuses the preference "default", and has a floor; with
 *             unreadable=1 the preference cannot be read
 *   like=intel  active, with a global min_perf_pct that no policy's limits show,
 *             no_turbo, and the uncore of a Xeon 6 with two clusters
 */
#include <linux/cpu.h>
#include <linux/cpufreq.h>
#include <linux/module.h>
#include <linux/percpu.h>

#define LOW_KHZ 800000
#define HIGH_KHZ 3000000
#define STEP_KHZ 100000
#define STEPS ((HIGH_KHZ - LOW_KHZ) / STEP_KHZ + 1)

static bool active;
module_param(active, bool, 0444);
static uint group = 1;
module_param(group, uint, 0444);
static char *like = "";
module_param(like, charp, 0444);
static bool unreadable;
module_param(unreadable, bool, 0444);
static uint clamp, min_perf_pct, no_turbo;
static bool is_acpi, is_amd, is_intel, is_loaded;

static void update_policies(void)
{
	unsigned int cpu;

	if (is_loaded)
		for_each_online_cpu(cpu)
			cpufreq_update_policy(cpu);
}

static int set_clamp(const char *text, const struct kernel_param *parameter)
{
	int error = param_set_uint(text, parameter);

	update_policies();
	return error;
}

static const struct kernel_param_ops clamp_ops = { .set = set_clamp, .get = param_get_uint };
module_param_cb(clamp, &clamp_ops, &clamp, 0644);

static struct cpufreq_frequency_table steps[STEPS + 1];
static DEFINE_PER_CPU(unsigned int, khz_now) = LOW_KHZ;

static const char *const preferences[] = {
	"performance", "balance_performance", "balance_power", "power",
};
static DEFINE_PER_CPU(int, preference) = 1;

/* The first CPU of a group holds the frequency for all of it. */
static unsigned int leader(unsigned int cpu)
{
	return cpu - cpu % group;
}

static unsigned int fake_get(unsigned int cpu)
{
	return max(per_cpu(khz_now, leader(cpu)), HIGH_KHZ / 100 * min_perf_pct);
}

static int fake_target(struct cpufreq_policy *policy, unsigned int index)
{
	per_cpu(khz_now, leader(policy->cpu)) = steps[index].frequency;
	return 0;
}

static int fake_setpolicy(struct cpufreq_policy *policy)
{
	bool fast = policy->policy == CPUFREQ_POLICY_PERFORMANCE;

	per_cpu(khz_now, leader(policy->cpu)) = fast ? policy->max : policy->min;
	return 0;
}

static ssize_t show_energy_performance_available_preferences(struct cpufreq_policy *policy,
							     char *text)
{
	return sysfs_emit(text, "default performance balance_performance balance_power power\n");
}

static ssize_t show_energy_performance_preference(struct cpufreq_policy *policy, char *text)
{
	bool locked = policy->policy == CPUFREQ_POLICY_PERFORMANCE;

	if (unreadable)
		return -EIO;
	return sysfs_emit(text, "%s\n",
			  preferences[locked ? 0 : per_cpu(preference, leader(policy->cpu))]);
}

static ssize_t store_energy_performance_preference(struct cpufreq_policy *policy,
						   const char *text, size_t size)
{
	int chosen = sysfs_streq(text, "default") ? 1 : sysfs_match_string(preferences, text);

	if (is_amd && sysfs_streq(text, "default"))
		return -EINVAL;
	if (chosen < 0)
		return chosen;
	if (policy->policy == CPUFREQ_POLICY_PERFORMANCE)
		return chosen ? -EBUSY : size;
	per_cpu(preference, leader(policy->cpu)) = chosen;
	return size;
}

cpufreq_freq_attr_ro(energy_performance_available_preferences);
cpufreq_freq_attr_rw(energy_performance_preference);

static ssize_t show_amd_pstate_lowest_nonlinear_freq(struct cpufreq_policy *policy, char *text)
{
	return sysfs_emit(text, "1400000\n");
}

static ssize_t show_freqdomain_cpus(struct cpufreq_policy *policy, char *text)
{
	unsigned int first = policy->cpu & ~3;

	return sysfs_emit(text, "%u %u %u %u\n", first, first + 1, first + 2, first + 3);
}

cpufreq_freq_attr_ro(amd_pstate_lowest_nonlinear_freq);
cpufreq_freq_attr_ro(freqdomain_cpus);
static struct freq_attr *active_files[] = {
	&energy_performance_available_preferences, &energy_performance_preference, NULL, NULL,
};
static struct freq_attr *acpi_files[] = {
	&cpufreq_freq_attr_scaling_available_freqs, &freqdomain_cpus, NULL,
};

/* Intel's folders beside those of the CPUs hold plain numbers. */
struct number {
	struct kobj_attribute file;
	unsigned int *value;
};

enum { MIN, MAX, INITIAL_MIN, INITIAL_MAX, PACKAGE, DOMAIN, UNCORE_FILES };
static const char *const uncore_files[] = {
	"min_freq_khz", "max_freq_khz", "initial_min_freq_khz", "initial_max_freq_khz",
	"package_id", "domain_id",
};
static const char *const uncore_folders[] = { "package_00_die_00", "uncore00", "uncore01" };
static unsigned int uncore[3][UNCORE_FILES] = {
	{ 800000, 2500000, 800000, 2500000 },
	{ 900000, 2200000, 800000, 2200000, 0, 0 },
	{ 800000, 2500000, 800000, 2500000, 0, 3 },
};
static struct number numbers[20];
static struct kobject *folders[5];
static unsigned int number_count, folder_count;

static ssize_t show_number(struct kobject *folder, struct kobj_attribute *file, char *text)
{
	return sysfs_emit(text, "%u\n", *container_of(file, struct number, file)->value);
}

/* A cluster refuses what is outside its range, and a write to the package reaches both. */
static ssize_t store_number(struct kobject *folder, struct kobj_attribute *file,
			    const char *text, size_t size)
{
	unsigned int *target = container_of(file, struct number, file)->value;
	unsigned int value, row, end;

	if (kstrtouint(text, 10, &value))
		return -EINVAL;
	for (end = MIN; end <= MAX; end++) {
		for (row = 1; row < 3; row++) {
			if (target == &uncore[0][end])
				uncore[row][end] = value;
			if (target == &uncore[row][end] &&
			    (value < uncore[row][INITIAL_MIN] || value > uncore[row][INITIAL_MAX]))
				return -EINVAL;
		}
	}
	*target = value;
	return size;
}

static struct kobject *add_folder(const char *name, struct kobject *parent)
{
	return folders[folder_count++] = kobject_create_and_add(name, parent);
}

static void add_number(struct kobject *folder, const char *name, unsigned int *value)
{
	struct number *number = &numbers[number_count++];

	number->file = (struct kobj_attribute){ { name, 0644 }, show_number, store_number };
	number->value = value;
	WARN_ON(sysfs_create_file(folder, &number->file.attr));
}

static void add_intel_folders(void)
{
	struct kobject *cpus = get_cpu_device(0)->kobj.parent, *all, *folder;
	unsigned int row, file;

	folder = add_folder("intel_pstate", cpus);
	add_number(folder, "min_perf_pct", &min_perf_pct);
	add_number(folder, "no_turbo", &no_turbo);
	all = add_folder("intel_uncore_frequency", cpus);
	for (row = 0; row < 3; row++) {
		folder = add_folder(uncore_folders[row], all);
		for (file = 0; file < (row ? UNCORE_FILES : PACKAGE); file++)
			add_number(folder, uncore_files[file], &uncore[row][file]);
	}
}

static int fake_verify(struct cpufreq_policy_data *wanted)
{
	if (clamp)
		wanted->max = min(wanted->max, clamp);
	if (!active)
		return cpufreq_generic_frequency_table_verify(wanted);
	cpufreq_verify_within_cpu_limits(wanted);
	return 0;
}

static int fake_init(struct cpufreq_policy *policy)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu)
		if (leader(cpu) == leader(policy->cpu))
			cpumask_set_cpu(cpu, policy->cpus);
	policy->min = policy->cpuinfo.min_freq = LOW_KHZ;
	policy->max = policy->cpuinfo.max_freq = HIGH_KHZ;
	/* A long latency keeps sampling governors from loading the emulator. */
	policy->cpuinfo.transition_latency = 10 * NSEC_PER_MSEC;
	if (active)
		policy->policy = CPUFREQ_POLICY_POWERSAVE;
	else
		policy->freq_table = steps;
	return 0;
}

static struct cpufreq_driver fake_driver = {
	.name = "fakefreq",
	.flags = CPUFREQ_CONST_LOOPS,
	.init = fake_init,
	.verify = fake_verify,
	.get = fake_get,
};

static int __init fake_load(void)
{
	unsigned int i;
	int error;

	if (!group)
		return -EINVAL;
	for (i = 0; i < STEPS; i++)
		steps[i].frequency = LOW_KHZ + i * STEP_KHZ;
	steps[STEPS].frequency = CPUFREQ_TABLE_END;
	is_acpi = !strcmp(like, "acpi");
	is_amd = !strcmp(like, "amd");
	is_intel = !strcmp(like, "intel");
	active |= is_amd || is_intel;
	if (active) {
		fake_driver.setpolicy = fake_setpolicy;
		fake_driver.attr = active_files;
	} else {
		fake_driver.target_index = fake_target;
		fake_driver.attr = cpufreq_generic_attr;
	}
	if (is_acpi) {
		strscpy(fake_driver.name, "acpi-cpufreq", CPUFREQ_NAME_LEN);
		fake_driver.attr = acpi_files;
		steps[0].frequency = 2300000;
		steps[1].frequency = 1800000;
		steps[2].frequency = 1200000;
		steps[3].frequency = CPUFREQ_TABLE_END;
	} else if (is_amd) {
		strscpy(fake_driver.name, "amd-pstate-epp", CPUFREQ_NAME_LEN);
		active_files[2] = &amd_pstate_lowest_nonlinear_freq;
	} else if (is_intel) {
		strscpy(fake_driver.name, "intel_pstate", CPUFREQ_NAME_LEN);
	}
	error = cpufreq_register_driver(&fake_driver);
	is_loaded = !error;
	if (is_loaded && is_intel)
		add_intel_folders();
	return error;
}

static void __exit fake_unload(void)
{
	while (folder_count)
		kobject_put(folders[--folder_count]);
	cpufreq_unregister_driver(&fake_driver);
}

module_init(fake_load);
module_exit(fake_unload);
MODULE_DESCRIPTION("cpufreq driver without hardware, for test guests");
MODULE_LICENSE("Dual MIT/GPL");
